//! A graph as the JSON that circuit-tracer's viewer and Neuronpedia open.

use std::path::Path;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::{
    build::Graph,
    influence::GraphScores,
    node::{Kind, Node},
};
use crate::{Result, files, text::Tokenizer};

/// A pruned graph in the field's format, with our scores and ablations under keys of their own.
/// Serialize it, or [`save`](Self::save) it.
///
/// ```
/// use residuum::analysis::graph::{self, Settings};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let graph = graph::attribute(&model, &[5, 17, 42], None, &Settings::default(), &|_, _| ())?;
/// let json = serde_json::json!(graph.file("tiny", None));
/// assert_eq!(json["nodes"][0]["node_id"], "E_5_0");
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Debug, Serialize)]
pub struct GraphFile<'a> {
    metadata: Value,
    #[serde(rename = "qParams")]
    view: Value,
    nodes: Vec<FileNode<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    links: Option<FileLinks<'a>>,
    #[serde(flatten)]
    scores: GraphScores,
    active_features: usize,
    ablations: Vec<Value>,
    correlation: Option<f64>,
    rank_correlation: Option<f64>,
}

#[derive(Debug, Serialize)]
struct FileNode<'a> {
    node_id: &'a str,
    #[serde(rename = "jsNodeId")]
    js_node_id: String,
    feature: i64,
    layer: String,
    ctx_idx: usize,
    feature_type: &'static str,
    clerp: String,
    token_prob: f32,
    is_target_logit: bool,
    run_idx: u8,
    reverse_ctx_idx: u8,
    influence: Option<f64>,
    activation: Option<f32>,
}

#[derive(Debug, Serialize)]
struct FileLink<'a> {
    source: &'a str,
    target: &'a str,
    weight: f32,
}

/// There may be millions, so they are named only as they are written.
#[derive(Debug)]
struct FileLinks<'a>(&'a Graph);

impl Serialize for FileLinks<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let Graph { nodes, links, .. } = self.0;
        serializer.collect_seq(links.iter().map(|link| FileLink {
            source: &nodes[link.source].id,
            target: &nodes[link.target].id,
            weight: link.weight,
        }))
    }
}

/// A token's text, or without a tokenizer its id.
fn text_of(tokenizer: Option<&Tokenizer>, token: u32) -> String {
    tokenizer.map_or_else(|| format!("#{token}"), |tokenizer| tokenizer.token(token))
}

/// What the viewer calls some transcoders. It finds a published set's examples under
/// `org/name//folder@revision`. Of a folder on this machine, only the name goes into the file.
fn scan(name: &str) -> String {
    let path = Path::new(name);
    if path.is_absolute() || path.is_dir() {
        return path.file_name().map_or(name.into(), |own| own.to_string_lossy().into_owned());
    }
    let Some((id, folder)) = name.split_once(':') else { return name.into() };
    let (repository, revision) = id.split_at(id.find('@').unwrap_or(id.len()));
    format!("{repository}//{}{revision}", folder.trim_end_matches('/'))
}

impl Graph {
    /// What pruning keeps, in the field's format. `slug` is what a viewer lists the graph as, and
    /// should be the name of its file, without `.json`.
    pub fn file(&self, slug: &str, tokenizer: Option<&Tokenizer>) -> GraphFile<'_> {
        let texts: Vec<_> = self.tokens.iter().map(|&token| text_of(tokenizer, token)).collect();
        let prompt = tokenizer.map_or_else(|| texts.join(" "), |any| any.decode(&self.tokens));
        let scan = self.basis.transcoders.as_ref().map_or("neurons".into(), |set| scan(set.name()));
        let id = |node: usize| &*self.nodes[node].id;
        let first_logit = self.nodes.iter().position(Node::is_logit);
        let kept = self.nodes.iter().enumerate().filter(|(_, node)| node.is_kept);
        let nodes = kept.map(|(at, node)| self.file_node(node, Some(at) == first_logit, tokenizer));
        let ablations = self.ablations.iter().map(|ablation| {
            json!({"node_id": id(ablation.node), "predicted": ablation.predicted, "measured": ablation.measured})
        });
        let mut metadata = json!({
            "slug": slug, "scan": scan, "transcoder_list": [], "prompt_tokens": texts,
            "prompt": prompt, "node_threshold": self.node_threshold, "schema_version": 1,
        });
        self.basis.model.warnings().store(&mut metadata, "warnings");
        GraphFile {
            metadata,
            view: json!({
                "pinnedIds": [], "supernodes": [], "linkType": "both", "clickedId": "", "sg_pos": "",
            }),
            nodes: nodes.collect(),
            links: Some(FileLinks(self)),
            scores: self.scores,
            active_features: self.active_features,
            ablations: ablations.collect(),
            correlation: self.correlation(),
            rank_correlation: self.rank_correlation(),
        }
    }

    /// The [file](Self::file)'s `links` alone.
    pub fn named_links(&self) -> impl Serialize {
        FileLinks(self)
    }

    fn file_node<'a>(
        &self,
        node: &'a Node,
        is_target_logit: bool,
        tokenizer: Option<&Tokenizer>,
    ) -> FileNode<'a> {
        let position = node.position;
        let mut clerp = String::new();
        let (feature_type, js_node_id, layer, feature) = match node.kind {
            Kind::Token(token) => {
                ("embedding", format!("E_{token}-{position}"), "E".into(), position as i64)
            }
            Kind::Feature(feature) => {
                // The viewer packs the layer and the index into one number, by Cantor's pairing.
                let sum = (feature.layer + feature.index) as i64;
                let paired = sum * (sum + 1) / 2 + feature.index as i64;
                let js_id = format!("{}_{}-0", feature.layer, feature.index);
                ("cross layer transcoder", js_id, feature.layer.to_string(), paired)
            }
            Kind::Error(layer) => {
                ("mlp reconstruction error", format!("{layer}_{position}-0"), layer.to_string(), -1)
            }
            Kind::Logit(token) => {
                let text = text_of(tokenizer, token);
                clerp = format!("Output \"{text}\" (p={:.3})", node.activation);
                let layer = self.basis.model.dims().layers + 1;
                ("logit", format!("L_{token}-{position}"), layer.to_string(), token.into())
            }
        };
        FileNode {
            node_id: &node.id,
            js_node_id,
            feature,
            layer,
            ctx_idx: position,
            feature_type,
            clerp,
            token_prob: node.probability() as f32,
            is_target_logit,
            run_idx: 0,
            reverse_ctx_idx: 0,
            influence: (!node.is_logit()).then_some(node.running_share),
            activation: node.feature().map(|_| node.activation),
        }
    }
}

impl GraphFile<'_> {
    /// Leaves out the `links`, of which there may be millions.
    #[must_use]
    pub fn without_links(self) -> Self {
        Self { links: None, ..self }
    }

    /// Sets `metadata.scan`, unless given `None`. Neuronpedia needs one of its model ids there, such
    /// as `gemma-2-2b`. Otherwise it names the transcoders, by which circuit-tracer's viewer finds
    /// their features' examples.
    #[must_use]
    pub fn scan(mut self, scan: Option<&str>) -> Self {
        if let Some(scan) = scan {
            self.metadata["scan"] = scan.into();
        }
        self
    }

    /// Writes the file atomically.
    ///
    /// # Errors
    /// If it cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        files::write_json(path.as_ref(), self)
    }
}
