//! Editing facts into MLPs: ROME (Meng et al. 2022) and MEMIT (Meng et al. 2023).

mod fluency;
mod overlay;
mod prompts;
mod scores;
mod statistics;
mod values;

use std::{ops::Range, path::PathBuf};

pub use fluency::{continuation, fluency};
use overlay::Update;
pub use overlay::{Edit, save_checkpoint};
use prompts::Request;
pub use scores::{EditScores, likeliest_target, scores};
use statistics::Statistics;

use super::{Progress, linalg};
use crate::analysis::vectors::SameLength;
use crate::{
    Corpus, Dims, Logits, Model, Result, Run, Site, SiteKind,
    error::ensure,
    kernels::Matrix,
    limits,
    macros::builder_methods,
    text::{Fact, Tokenizer},
};

/// The facts that memory is left for, when the statistics are gathered.
const USUAL_FACTS: usize = 100;

/// How facts are written into the weights.
///
/// ```
/// use residuum::analysis::edit::{Editing, Algorithm};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// assert_eq!(Editing::new(&model, Algorithm::Rome).layers.len(), 1);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// One fact after another, each a rank-one update of one layer that maps its key exactly.
    Rome,
    /// All facts at once, spread over several layers.
    Memit,
}

impl std::str::FromStr for Algorithm {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim() {
            "rome" => Ok(Self::Rome),
            "memit" => Ok(Self::Memit),
            _ => Err(crate::Error::Input(format!("expected rome or memit, not {text:?}"))),
        }
    }
}

impl std::fmt::Display for Algorithm {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(if *self == Self::Rome { "rome" } else { "memit" })
    }
}

/// How [`Editor`] works.
///
/// ```
/// use residuum::{analysis::edit::{Editing, Algorithm}, text::Fact};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let tokenizer = residuum::text::Tokenizer::load(&residuum::Repo::open("tests/fixtures/tokenizer")?)?;
/// let settings = Editing::new(&model, Algorithm::Memit).layers(vec![0]).steps(10);
/// settings.check(&model, &tokenizer, &[Fact::new("When {} went to", "Mary", "John", None)?])?;
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Editing {
    /// ROME or MEMIT.
    pub algorithm: Algorithm,
    /// The layers whose MLPs change, rising. ROME takes one.
    pub layers: Vec<usize>,
    /// The most steps in which a value is optimised.
    pub steps: usize,
    /// The most that the subject's stream may move, as a multiple of its length.
    pub reach: f32,
    /// For MEMIT: how many of the corpus's keys weigh as much as one fact.
    pub caution: f32,
    /// Whether prompts start with the beginning-of-text token.
    pub bos: bool,
    /// Chooses the texts that the model puts before each prompt.
    pub seed: u64,
    /// A folder in which the keys' statistics are kept, under the model's and the corpus's content.
    pub cache: Option<PathBuf>,
}

impl Editing {
    builder_methods!(layers: Vec<usize>, steps: usize, reach: f32, caution: f32, bos: bool, seed: u64, cache: PathBuf);

    /// The defaults for a model. They edit at about a sixth of its depth.
    pub fn new(model: &Model, algorithm: Algorithm) -> Self {
        let depth = model.dims().layers;
        let layers = match algorithm {
            Algorithm::Rome => vec![depth / 6],
            Algorithm::Memit => (depth / 12..=depth / 4).take(5).collect(),
        };
        Self {
            algorithm,
            layers,
            steps: 25,
            reach: if algorithm == Algorithm::Rome { 1.5 } else { 0.6 },
            caution: 1000.0,
            bos: false,
            seed: 0,
            cache: None,
        }
    }

    /// Refuses settings and facts that cannot be edited or scored, without running the model. Call
    /// it before [`Editor::new`], whose statistics can take minutes.
    ///
    /// # Errors
    /// If a setting is out of range, there are no facts or too many, a prompt with its target
    /// does not fit the model, or a subject is just the first token.
    pub fn check(&self, model: &Model, tokenizer: &Tokenizer, facts: &[Fact]) -> Result<()> {
        self.check_settings(model)?;
        self.check_facts(model, facts)?;
        for fact in facts {
            scores::check_fit(model, tokenizer, fact, self.bos)?;
            prompts::check_subject(tokenizer, fact, self.bos)?;
        }
        self.check_memory(model, facts.len())
    }

    fn check_memory(&self, model: &Model, facts: usize) -> Result<()> {
        let statistics = Statistics::least_bytes(model, self.layers.len(), self.cache.is_some());
        let what = format_args!("an edit of MLPs with {} neurons", model.dims().d_mlp);
        model.check_memory(what, statistics + self.bytes_beside_statistics(model, facts))
    }

    /// The memory of the edited matrices and the facts' keys, and the least for the passes.
    fn bytes_beside_statistics(&self, model: &Model, facts: usize) -> usize {
        let Dims { d_mlp, d_model, .. } = *model.dims();
        // When ROME edits its layer again, the old matrix is held until the new one is complete.
        let matrices =
            self.layers.len() + usize::from(self.algorithm == Algorithm::Rome && facts > 1);
        let together = if self.algorithm == Algorithm::Rome { 1 } else { facts };
        // Solving holds its right side in `f32` and `f64`, and its matrix twice more in `f64`.
        let solving = together * (4 * (d_mlp + d_model) + 5 * together);
        let updates = facts * self.layers.len() * (d_mlp + d_model);
        let values = matrices * d_mlp * d_model + solving + updates;
        values * size_of::<f32>() + values::least_bytes(model)
    }

    fn check_settings(&self, model: &Model) -> Result<()> {
        let Self { algorithm, layers, steps, reach, caution, .. } = self;
        ensure!(
            !layers.is_empty() && layers.is_sorted_by(|a, b| a < b),
            "give the layers in rising order, each once"
        );
        ensure!(
            *algorithm != Algorithm::Rome || layers.len() == 1,
            "ROME edits one layer, not {}",
            layers.len()
        );
        layers.iter().try_for_each(|&layer| model.check_site(SiteKind::MlpPost.at(layer)))?;
        let is_in_parts = |&layer: &usize| model.has_site(SiteKind::MlpParts.at(layer));
        ensure!(
            !layers.iter().any(is_in_parts),
            "an MLP with norms among its experts cannot be edited"
        );
        let what = "the number of neurons in an edited MLP";
        limits::check(what, model.dims().d_mlp, limits::EDITED_NEURONS)?;
        ensure!(*steps > 0, "a value needs at least one step");
        limits::check("the number of steps", *steps, limits::STEPS)?;
        ensure!(
            *reach > 0.0 && *caution >= 0.0 && (reach + caution).is_finite(),
            "the reach must be above 0, and the caution 0 or more"
        );
        Ok(())
    }

    fn check_facts(&self, model: &Model, facts: &[Fact]) -> Result<()> {
        ensure!(!facts.is_empty(), "there are no facts to edit");
        limits::check("the number of facts", facts.len(), limits::PAIRS)?;
        // The layers after this one read its keys and values, if there are any.
        let last = model.sites_of(SiteKind::K).filter_map(|site| site.layer()).max().unwrap_or(0);
        ensure!(
            self.layers.iter().all(|&layer| layer < last)
                || facts.iter().all(|fact| fact.after.is_empty()),
            "from layer {last} on, no later position reads a layer's output at the subject; edit earlier layers"
        );
        Ok(())
    }
}

/// A model with the statistics that editing it needs.
///
/// ```
/// use residuum::{analysis::edit::{Editing, Editor, Algorithm}, text::Fact};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let tokenizer = residuum::text::Tokenizer::load(&residuum::Repo::open("tests/fixtures/tokenizer")?)?;
/// # let corpus: Vec<Vec<u32>> = (0..8).map(|row| (0..24).map(|column| (row * 31 + column * 7) % 97).collect()).collect();
/// let facts = [Fact::new("When {} went to", "Mary", "John", None)?];
/// let settings = Editing::new(&model, Algorithm::Rome).steps(3);
/// let edit = Editor::new(&model, &corpus, &settings)?.edit(&tokenizer, &facts, &|_, _| ())?;
/// assert_ne!(edit.apply(&model)?.fingerprint(), model.fingerprint());
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Debug)]
pub struct Editor<'a> {
    model: &'a Model,
    settings: &'a Editing,
    /// For each layer, the mean of `kᵀ · k` over the corpus.
    statistics: Vec<Statistics>,
}

impl<'a> Editor<'a> {
    /// Gathers the statistics of the layers' keys over a corpus, or finds them in the cache.
    ///
    /// # Errors
    /// If a setting does not fit the model or its [budget](Model::with_memory), or the corpus cannot
    /// be used. A cache that cannot be written is only logged as a warning, unless the statistics
    /// have to wait there for want of memory.
    pub fn new(model: &'a Model, corpus: &dyn Corpus, settings: &'a Editing) -> Result<Self> {
        settings.check_settings(model)?;
        let cache = settings.cache.as_deref();
        settings.check_memory(model, 1)?;
        // The facts are not known yet, so there is room for a usual number.
        let other_bytes = settings.bytes_beside_statistics(model, USUAL_FACTS);
        let statistics =
            Statistics::of_layers(model, corpus, &settings.layers, cache, other_bytes)?;
        Ok(Self { model, settings, statistics })
    }

    /// Finds the change of weights that makes each fact's prompt go on with its new target.
    ///
    /// # Errors
    /// If there is no fact, or one does not fit the model.
    pub fn edit(&self, tokenizer: &Tokenizer, facts: &[Fact], progress: Progress) -> Result<Edit> {
        self.settings.check_facts(self.model, facts)?;
        let requests = prompts::requests(self.model, tokenizer, facts, self.settings)?;
        let mut edit = Edit::none(self.model);
        let mut model = self.model.clone();
        let together = if self.settings.algorithm == Algorithm::Rome { 1 } else { requests.len() };
        for (index, requests) in requests.chunks(together).enumerate() {
            let report =
                |done: usize| progress((index * together + done) as u64, facts.len() as u64);
            for (group, site) in self.groups() {
                let is_last = group.end == self.settings.layers.len();
                let report = |done| {
                    if is_last {
                        report(done)
                    }
                };
                model = self.write(model, requests, group, site, &mut edit, &report)?;
            }
        }
        Ok(edit)
    }

    /// The edited layers, by their places in the settings, in groups that share one shift. Each
    /// comes with the site at which that shift is found.
    fn groups(&self) -> Vec<(Range<usize>, Site)> {
        let layers = &self.settings.layers;
        let last = layers[layers.len() - 1];
        if !self.model.has_site(SiteKind::MlpRaw.at(last)) {
            return vec![(0..layers.len(), SiteKind::ResidPost.at(last))];
        }
        // A norm after the MLP would rescale a shift that was meant for the stream. So each layer
        // in turn gets one of its own, found before that norm, for what is still to be learned.
        let alone =
            |(index, &layer): (usize, &usize)| (index..index + 1, SiteKind::MlpRaw.at(layer));
        layers.iter().enumerate().map(alone).collect()
    }

    /// Each layer of a group in turn takes an equal part of what the subjects still lack at `site`.
    fn write(
        &self,
        mut model: Model,
        requests: &[Request],
        group: Range<usize>,
        site: Site,
        edit: &mut Edit,
        progress: &dyn Fn(usize),
    ) -> Result<Model> {
        let layers = &self.settings.layers[group.clone()];
        let caution =
            if self.settings.algorithm == Algorithm::Rome { 0.0 } else { self.settings.caution };
        // Where each subject's stream should end up: where it is now, plus its shift.
        let mut goals = values::optimise(&model, requests, site, self.settings, progress)?;
        for (done, (&layer, statistics)) in layers.iter().zip(&self.statistics[group]).enumerate() {
            let [keys, streams] = at_subjects(&model, requests, layer, site)?;
            if done == 0 {
                goals.add_matrix(&streams)?;
            }
            let layers_to_come = (layers.len() - done) as f32;
            let residuals = Matrix::from_fn(goals.rows(), goals.columns(), |request, row| {
                for (out, (goal, stream)) in
                    row.iter_mut().zip(goals[request].iter().zip(&streams[request]))
                {
                    *out = (goal - stream) / layers_to_come;
                }
            });
            // With the keys `K` and their statistics `C`, the update is
            // `C⁻¹Kᵀ · (caution · I + K C⁻¹Kᵀ)⁻¹ · residuals`.
            let whitened = statistics.whiten(&model, &keys)?;
            let mut overlaps = model.kernels().multiply_transposed(&keys, &whitened)?;
            overlaps.for_each_row(|row, values| values[row] += caution);
            let values = linalg::solve(&overlaps, &residuals.transposed())?.transposed();
            model = model.with_mlp_update(layer, &whitened, &values)?;
            edit.updates.push(Update { layer, keys: whitened, values });
        }
        Ok(model)
    }
}

/// For each request, at its subject's last token and averaged over its prompts: the neurons of
/// `layer`, and the values of `site`.
fn at_subjects(
    model: &Model,
    requests: &[Request],
    layer: usize,
    site: Site,
) -> Result<[Matrix; 2]> {
    let dims = model.dims().of_layer(layer);
    let mut means = [dims.d_mlp, dims.d_model].map(|width| Matrix::zeros(requests.len(), width));
    let mut runs = Vec::new();
    // For each run, its request and its share of that request's mean.
    let mut owners = Vec::new();
    for (index, request) in requests.iter().enumerate() {
        for prompt in &request.prompts {
            let subject = prompt.subject..prompt.subject + 1;
            let run = Run::new(&prompt.tokens)
                .read_at(SiteKind::MlpPost.at(layer), subject.clone())
                .read_at(site, subject);
            runs.push(run.logits(Logits::None));
            owners.push((index, 1.0 / request.prompts.len() as f32));
        }
    }
    model.run_each(runs, |run, output| {
        let (request, share) = owners[run];
        for (mean, table) in means.iter_mut().zip(output.reads()) {
            model.kernels().add_times(&mut mean[request], share, table.as_slice());
        }
        Ok(())
    })?;
    Ok(means)
}
