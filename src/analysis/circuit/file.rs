//! The circuit file.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Circuit, Level, eap};
use crate::{At, Error, Model, Result, Warnings, analysis::heads, error::ensure, files, limits};

const FORMAT: &str = "residuum-circuit";
const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    #[serde(rename = "format")]
    _format: String,
    #[serde(rename = "version")]
    _version: u32,
    /// The layers, heads and key-value heads of the model that it was found in.
    shape: Option<[usize; 3]>,
    heads: Option<Vec<Entry>>,
    edges: Option<Vec<Entry>>,
    #[serde(default, rename = "warnings")]
    _warnings: Warnings,
}

#[derive(Deserialize, Serialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(
    expecting = "expected a name in quotes, such as \"9.10\", or an object with only `name`, `score` and `at`, which is in quotes too"
)]
enum Entry {
    Name(String),
    Full {
        name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        score: Option<f64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        at: Option<String>,
    },
}

impl Circuit {
    fn shape(&self) -> [usize; 3] {
        [self.graph.dims().layers, self.graph.dims().heads, self.graph.dims().kv_heads]
    }

    /// Writes a circuit file.
    ///
    /// # Errors
    /// If it cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let entry = |member: &usize| Entry::Full {
            name: self.name(*member),
            score: Some(self.scores[*member]).filter(|&score| score != 0.0),
            at: self.places.get(member).map(At::to_string),
        };
        let key = if self.level == Level::Heads { "heads" } else { "edges" };
        let members: Vec<_> = self.members.iter().map(entry).collect();
        let mut stored =
            json!({"format": FORMAT, "version": VERSION, "shape": self.shape(), key: members});
        self.warnings.store(&mut stored, "warnings");
        files::write(path.as_ref(), format!("{stored:#}\n").as_bytes())
    }

    /// Reads a circuit file, or the EAP-IG library's graph JSON. Under grouped-query attention, a
    /// graph may keep an edge into one head's key or value and not into those of its group.
    ///
    /// # Errors
    /// If it is neither, is of a later version, or belongs to a model of another shape. A graph is
    /// refused if it keeps only some of a node's neurons, or has scores and keeps no edge: for that,
    /// see [`load_strongest`](Self::load_strongest).
    pub fn load(model: &Model, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let stored = read_json(path)?;
        let read = if stored.get("cfg").is_some() {
            Self::from_eap(model, stored, None)
        } else {
            files::check_format(path, &stored, FORMAT, VERSION)?;
            Warnings::restore(&stored["warnings"], path);
            Self::from_stored(model, stored)
        };
        read.map_err(|error| Error::file(path, error))
    }

    /// Reads the EAP-IG library's graph JSON, and keeps the `edges` whose scores are largest in size,
    /// whatever it marks as kept. Of those, any on no path from the input to the logits are dropped.
    ///
    /// # Errors
    /// If it is no such graph, belongs to a model of another shape, or has no scores on its edges.
    pub fn load_strongest(model: &Model, path: impl AsRef<Path>, edges: usize) -> Result<Self> {
        let path = path.as_ref();
        let stored = read_json(path)?;
        if stored.get("cfg").is_none() {
            return Err(Error::file(
                path,
                "only EAP's graph JSON can be cut to its strongest edges",
            ));
        }
        Self::from_eap(model, stored, Some(edges)).map_err(|error| Error::file(path, error))
    }

    fn from_stored(model: &Model, stored: Value) -> Result<Self> {
        let stored =
            Stored::deserialize(stored).map_err(|error| Error::Input(error.to_string()))?;
        ensure!(
            stored.heads.is_some() != stored.edges.is_some(),
            "expected either `heads` or `edges`"
        );
        let of_heads = stored.heads.is_some();
        let expected = Self::empty(model, Level::Heads)?.shape();
        let shape = stored.shape.unwrap_or(expected);
        // Such a circuit came from a graph in which every head has a key and a value of its own.
        let [layers, heads, _] = expected;
        let is_ungrouped = !of_heads && shape == [layers, heads, heads];
        ensure!(
            shape == expected || is_ungrouped,
            "its model has {shape:?} layers, heads and key-value heads, and this one {expected:?}"
        );
        let model = &if is_ungrouped { model.ungrouped() } else { model.clone() };
        let entries: Vec<_> = (stored.heads.or(stored.edges).into_iter().flatten())
            .map(|entry| match entry {
                Entry::Name(name) => (name, None, None),
                Entry::Full { name, score, at } => (name, score, at),
            })
            .collect();
        let mut circuit = if of_heads {
            let head = |(name, _, at): &(String, _, Option<String>)| {
                let head = heads::parse(name).ok_or_else(|| {
                    Error::Input(format!("{name:?} is not a head such as \"9.6\""))
                })?;
                Ok((head, at.as_deref().map_or(Ok(At::All), str::parse)?))
            };
            Self::of_heads(model, entries.iter().map(head).collect::<Result<Vec<_>>>()?)?
        } else {
            ensure!(
                entries.iter().all(|entry| entry.2.is_none()),
                "an edge is kept at every position, so it takes no `at`"
            );
            Self::of_edges(model, entries.iter().map(|entry| &entry.0))?
        };
        for (&member, entry) in circuit.members.iter().zip(&entries) {
            circuit.scores[member] = entry.1.unwrap_or(0.0);
        }
        Ok(circuit)
    }
}

pub(super) fn read_json(path: &Path) -> Result<Value> {
    let text = eap::with_null_for_nan(&files::read_text(path, limits::GRAPH_BYTES)?);
    serde_json::from_str(&text).map_err(|error| Error::file(path, error))
}
