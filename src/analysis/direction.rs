//! A difference of means, which is the usual vector to steer with.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{
    Progress,
    changes::SiteName,
    prompts::{RunningMean, covering, for_each_example, positions_in_each, runs, texts},
};
use crate::{
    At, Error, Example, Model, Result, Run, Site, SiteKind, Warnings, error::ensure, files, limits,
};

const FORMAT: &str = "residuum-direction";
const VERSION: u32 = 1;

/// For each layer, the mean of a site over some prompts less its mean over others.
///
/// ```
/// use residuum::{At, Example, SiteKind, Target, analysis::Direction};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let (positive, negative) = ([Example::new([5, 17])], [Example::new([5, 18])]);
/// let (site, last) = (SiteKind::ResidPre, At::last());
/// let direction = Direction::between(&model, &positive, &negative, site, &last, &|_, _| ())?;
/// let steered = model.under([Target::new(site.at(1)).steer(direction.at(site.at(1))?)])?;
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Direction {
    site: SiteKind,
    stored: Stored,
}

/// The keys of a direction's file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Stored {
    format: String,
    version: u32,
    /// The model's name is only for messages. Its fingerprint is what is checked.
    model: String,
    fingerprint: String,
    site: String,
    at: String,
    direction: Vec<Vec<f32>>,
    #[serde(default)]
    error: Option<Vec<Vec<f32>>>,
    #[serde(default)]
    mean_norm: Vec<f64>,
    #[serde(default, skip_serializing_if = "Warnings::is_empty")]
    warnings: Warnings,
}

/// What one set of prompts comes to in one layer.
#[derive(Clone)]
struct Means {
    values: Vec<RunningMean>,
    norm: RunningMean,
}

impl Direction {
    /// The mean over the `positive` prompts less that over the `negative` ones. A prompt counts once,
    /// with the mean over its positions `at`. The first position is left out of those, unless it is
    /// the only one in every prompt.
    ///
    /// # Errors
    /// If a set is empty, a prompt lacks those positions or is left with none, the two sets do not
    /// differ there, or the site has no fixed width or lies in no layer.
    pub fn between(
        model: &Model,
        positive: &[Example],
        negative: &[Example],
        site: SiteKind,
        at: &At,
        progress: Progress,
    ) -> Result<Self> {
        let name = SiteName::from(site);
        ensure!(
            !site.has_keys() && site.at(0).layer().is_some(),
            "a direction needs a site of fixed width in each layer, which {name} is not"
        );
        model.check_site(site.at(0))?;
        ensure!(
            !positive.is_empty() && !negative.is_empty(),
            "each side needs at least one prompt"
        );
        let task = [positive, negative].concat();
        let texts = texts(model, &task, &[at])?;
        let positions = without_the_sink(&task, positions_in_each(&task, &texts, at)?, at)?;
        let rows = positions.iter().map(|own| covering(own).len()).max().unwrap_or(0);
        let longest = texts.iter().map(Vec::len).max();
        let widths = model.dims().each_layer().map(|dims| site.width(&dims, 0));
        ensure!(
            widths.clone().min() == widths.clone().max(),
            "this site's width differs from layer to layer, and a direction has one for them all"
        );
        let values: usize = widths.sum();
        // Each value has a mean in both sets, and then a difference and its error.
        let _means = model.count_memory(values * 2 * (size_of::<RunningMean>() + size_of::<f32>()));
        let pass_bytes =
            rows * values * size_of::<f32>() + model.memory_for_pass(longest.unwrap_or(0));
        model.check_memory("taking these prompts' means", pass_bytes)?;
        let [more, less] =
            means(model, runs(&task, &texts), &positions, positive.len(), site, progress)?;
        let layers = || more.iter().zip(&less);
        let difference = |(more, less): (&Means, &Means)| {
            more.values.iter().zip(&less.values).map(|(a, b)| (a.mean - b.mean) as f32).collect()
        };
        let error = |(more, less): (&Means, &Means)| {
            let pairs = more.values.iter().zip(&less.values);
            pairs.map(|(a, b)| Some(libm::hypot(a.error()?, b.error()?) as f32)).collect()
        };
        let direction: Vec<Vec<f32>> = layers().map(difference).collect();
        if !direction.iter().flatten().all(|x| x.is_finite()) {
            return Err(Error::NotFinite("the direction".into()));
        }
        ensure!(
            direction.iter().flatten().any(|&x| x != 0.0),
            "the two sides are the same at {at}, so there is no direction; if only their answers \
     differ, take it at `generated`"
        );
        let stored = Stored {
            format: FORMAT.into(),
            version: VERSION,
            model: String::new(),
            fingerprint: fingerprint(model),
            site: name.to_string(),
            at: at.to_string(),
            direction,
            error: layers().map(error).collect(),
            mean_norm: layers().map(|(a, b)| (a.norm.mean + b.norm.mean) / 2.0).collect(),
            warnings: model.warnings().clone(),
        };
        Ok(Self { site, stored })
    }

    /// The kind of site at which it was found.
    pub fn site(&self) -> SiteKind {
        self.site
    }

    /// Each layer's vector.
    pub fn vectors(&self) -> &[Vec<f32>] {
        &self.stored.direction
    }

    /// The standard error of each of those values, if both sets had at least two prompts.
    pub fn errors(&self) -> Option<&[Vec<f32>]> {
        self.stored.error.as_deref()
    }

    /// The length of each layer's vector.
    pub fn norms(&self) -> Vec<f64> {
        self.vectors().iter().map(|vector| norm(vector.iter().copied().map(f64::from))).collect()
    }

    /// In each layer, the mean length of the site's own values. It shows how large a factor is.
    pub fn site_norms(&self) -> &[f64] {
        &self.stored.mean_norm
    }

    /// The vector of a site's layer. One that was found in the stream, or in something that is added
    /// to it, serves at any other such site.
    ///
    /// # Errors
    /// If it was found at a site of another space, or there is no such layer.
    pub fn at(&self, site: Site) -> Result<&[f32]> {
        ensure!(
            site.kind() == self.site || site.kind().is_of_stream() && self.site.is_of_stream(),
            "this direction was found at the site {}, not at {}",
            SiteName::from(self.site),
            SiteName::from(site.kind())
        );
        let last = self.vectors().len().saturating_sub(1);
        let layer = site.layer().unwrap_or(if site.kind() == SiteKind::Final { last } else { 0 });
        let vector = self.vectors().get(layer).map(Vec::as_slice);
        vector.ok_or_else(|| Error::Input(format!("this direction has no layer {layer}")))
    }

    /// Writes it as JSON, or to a name that ends in `.gguf` as a control vector for llama.cpp.
    /// `model_name` is what a refusal will call the model that it belongs to.
    ///
    /// # Errors
    /// If the file cannot be written, or a control vector is not of the stream between layers.
    pub fn save(&self, path: impl AsRef<Path>, model_name: &str) -> Result<()> {
        let path = path.as_ref();
        if path.extension().is_some_and(|end| end == "gguf") {
            ensure!(
                matches!(self.site, SiteKind::ResidPre | SiteKind::ResidPost),
                "llama.cpp adds a control vector between layers, so it needs the site resid"
            );
            // The stream before one layer is the stream after the layer before.
            let vectors = self.vectors().iter().skip(usize::from(self.site == SiteKind::ResidPre));
            return crate::text::write_control_vector(path, vectors.map(Vec::as_slice).enumerate());
        }
        let stored = Stored { model: model_name.into(), ..self.stored.clone() };
        files::write_with(path, |out| {
            serde_json::to_writer(out, &stored).map_err(|error| Error::file(path, error))
        })
    }

    /// Reads what [`save`](Self::save) wrote.
    ///
    /// # Errors
    /// If the file holds no direction, or one that was found in another model.
    pub fn load(model: &Model, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::from_json(model, path, files::read_json(path, limits::TASK_BYTES)?)
    }

    pub(super) fn from_json(model: &Model, path: &Path, json: serde_json::Value) -> Result<Self> {
        files::check_format(path, &json, FORMAT, VERSION)?;
        let refuse = |problem: String| Error::file(path, problem);
        let stored: Stored =
            serde_json::from_value(json).map_err(|error| refuse(error.to_string()))?;
        if stored.fingerprint != fingerprint(model) {
            return Err(refuse(format!(
                "this direction was found in {:?}, whose weights are not this model's; to use it \
                 all the same, save one layer's vector as a plain list",
                stored.model
            )));
        }
        let site = stored.site.parse::<SiteName>().map_err(|error| refuse(error.to_string()))?;
        let (layers, width) = (model.dims().layers, site.kind().at(0).width(model.dims(), 0));
        let fits = |vector: &Vec<f32>| {
            vector.len() == width && width > 0 && vector.iter().all(|x| x.is_finite())
        };
        if stored.direction.len() != layers || !stored.direction.iter().all(fits) {
            return Err(refuse(format!("expected {layers} vectors of {width} finite numbers")));
        }
        stored.warnings.log_for(path);
        Ok(Self { site: site.kind(), stored })
    }
}

/// The first position is an attention sink. Its huge activations would swamp any others in a mean,
/// and make the direction one of the prompts' lengths.
fn without_the_sink(
    task: &[Example],
    positions: Vec<Vec<usize>>,
    at: &At,
) -> Result<Vec<Vec<usize>>> {
    if positions.iter().all(|own| *own == [0]) {
        return Ok(positions);
    }
    let mut positions = positions.into_iter();
    for_each_example(task, |_| {
        let mut own = positions.next().unwrap_or_default();
        own.retain(|&position| position > 0);
        ensure!(
            !own.is_empty(),
            "{at} is only this prompt's first token, whose huge activations would swamp the other \
             prompts'; give --bos"
        );
        Ok(own)
    })
}

fn fingerprint(model: &Model) -> String {
    format!("{:032x}", model.fingerprint())
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|x| x * x).sum::<f64>().sqrt()
}

/// The means of a site in each layer, over the first `positives` runs and over the rest.
fn means<'a>(
    model: &Model,
    runs: impl Iterator<Item = Run<'a>>,
    positions: &[Vec<usize>],
    positives: usize,
    site: SiteKind,
    progress: Progress,
) -> Result<[Vec<Means>; 2]> {
    let dims = model.dims();
    let values = vec![RunningMean::default(); site.at(0).width(dims, 0)];
    let layers = vec![Means { values, norm: RunningMean::default() }; dims.layers];
    let mut sides = [layers.clone(), layers];
    let total = positions.len() as u64;
    let runs = runs.zip(positions).map(|(run, positions)| {
        (0..dims.layers).fold(run, |run, layer| run.read_at(site.at(layer), covering(positions)))
    });
    model.run_each(runs, |prompt, output| {
        let layers = &mut sides[usize::from(prompt >= positives)];
        let positions = &positions[prompt];
        let count = positions.len() as f64;
        for (means, table) in layers.iter_mut().zip(output.reads()) {
            let rows = || positions.iter().map(|position| &table[position - positions[0]]);
            for (column, mean) in means.values.iter_mut().enumerate() {
                mean.add(rows().map(|row| f64::from(row[column])).sum::<f64>() / count);
            }
            let norms = rows().map(|row| norm(row.iter().copied().map(f64::from)));
            means.norm.add(norms.sum::<f64>() / count);
        }
        progress(prompt as u64 + 1, total);
        Ok(())
    })?;
    Ok(sides)
}
