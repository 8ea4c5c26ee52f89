//! Linear probes of the stream at each layer, beside a control task (Hewitt and Liang 2019).

mod classifier;
mod lbfgs;

use std::collections::BTreeSet;

use classifier::Features;
pub use classifier::Probe;

use super::Progress;
use crate::{
    Error, Model, Result, Site,
    error::ensure,
    kernels::Matrix,
    limits,
    macros::builder_methods,
    random::Random,
    text::{Labelled, Spellings, Tokenizer},
};

/// How [`train`] trains.
///
/// ```
/// use residuum::analysis::probe::Probing;
///
/// let settings = Probing::default().penalty(0.1).seed(7);
/// assert_eq!(settings.penalty, 0.1);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Probing {
    /// The loss is the mean cross-entropy plus half this times the squared weights, on features
    /// scaled to variance 1.
    pub penalty: f64,
    /// The most steps of L-BFGS.
    pub steps: usize,
    /// Whether each sentence starts with the beginning-of-text token.
    pub bos: bool,
    /// Chooses the control task's labels.
    pub seed: u64,
}

impl Probing {
    builder_methods!(penalty: f64, steps: usize, bos: bool, seed: u64);
}

impl Default for Probing {
    fn default() -> Self {
        Self { penalty: 3e-3, steps: 60, bos: false, seed: 0 }
    }
}

/// The result of [`train`]. Lists run over each layer's input, and then the last layer's output.
///
/// ```
/// use residuum::analysis::probe::{Probing, train};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let tokenizer = residuum::text::Tokenizer::load(&residuum::Repo::open("tests/fixtures/tokenizer")?)?;
/// # let mut sentence = residuum::text::Labelled::default();
/// # sentence.push("Mary", Some("name".into()));
/// # sentence.push("went", Some("verb".into()));
/// # let sentences = [sentence];
/// let trained = train(&model, &tokenizer, [&sentences, &sentences], &Probing::default(), &|_, _| ())?;
/// assert!(trained.accuracy[trained.best()] > trained.majority);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Probes {
    /// The classifiers.
    pub probes: Vec<Probe>,
    /// The share of the test's labels that each gets right.
    pub accuracy: Vec<f64>,
    /// The same for a random label for each word type, drawn from the training labels.
    pub control: Vec<f64>,
    /// The share of the test's labels that are the commonest training label.
    pub majority: f64,
    /// The number of labels in the test.
    pub tested: usize,
}

impl Probes {
    /// The standard error of a share of the test's labels, such as an accuracy, if there are at least
    /// two. It takes them to be independent, which those of one sentence are not quite.
    pub fn error_of(&self, share: f64) -> Option<f64> {
        (self.tested > 1).then(|| (share * (1.0 - share) / (self.tested - 1) as f64).sqrt())
    }

    /// The index of the most accurate probe. Of equals, it is the deepest.
    pub fn best(&self) -> usize {
        let depths = 0..self.accuracy.len();
        depths.max_by(|&a, &b| self.accuracy[a].total_cmp(&self.accuracy[b])).unwrap_or(0)
    }
}

/// The labels of a test that training lacks, sorted. No probe can get them right.
pub fn unseen_labels<'a>(training: &'a [Labelled], test: &'a [Labelled]) -> Vec<&'a str> {
    let mut spellings = Spellings::default();
    let known: BTreeSet<String> =
        labels_of(training).map(|label| spellings.first(label).into()).collect();
    let unseen = labels_of(test).filter(|label| !known.contains(spellings.first(label)));
    Vec::from_iter(unseen.collect::<BTreeSet<_>>())
}

/// The same sentences, with each label spelled as it was the first time.
fn respelled(sentences: &[Labelled], spellings: &mut Spellings) -> Vec<Labelled> {
    let mut sentences = sentences.to_vec();
    for (_, label) in sentences.iter_mut().flat_map(|sentence| &mut sentence.spans) {
        *label = spellings.first(label).into();
    }
    sentences
}

/// The label of every span, in order.
fn labels_of(sentences: &[Labelled]) -> impl Iterator<Item = &str> {
    sentences.iter().flat_map(|sentence| &sentence.spans).map(|(_, label)| label.as_str())
}

/// The memory that the training set's activations may take. Past it, layers take turns.
const ACTIVATION_BYTES: usize = 3 << 29;

/// Trains a classifier on the stream at each depth, where each span is read at its last token.
/// The [`Spellings`] of a label are one class.
///
/// # Errors
/// If there are fewer than two labels or no test, a sentence does not fit the model, or a limit is passed.
pub fn train(
    model: &Model,
    tokenizer: &Tokenizer,
    [training, test]: [&[Labelled]; 2],
    settings: &Probing,
    progress: Progress,
) -> Result<Probes> {
    let mut spellings = Spellings::default();
    let [training, test] = &[training, test].map(|sentences| respelled(sentences, &mut spellings));
    let labels: Vec<&str> = labels_of(training).collect();
    let names: Vec<String> =
        labels.iter().collect::<BTreeSet<_>>().into_iter().map(|&name| name.into()).collect();
    let width = model.dims().d_model;
    ensure!(
        names.len() > 1,
        "a probe needs at least two different labels to train on, not {names:?}; capitals do not count"
    );
    ensure!(settings.penalty > 0.0 && settings.penalty.is_finite(), "the penalty must be above 0");
    limits::check("the number of steps", settings.steps, limits::STEPS)?;
    limits::check("the number of different labels", names.len(), limits::CLASSES)?;
    limits::check(
        "the number of labels times the width",
        labels.len() * width.max(names.len()),
        limits::PROBE_VALUES,
    )?;
    let training = Dataset::new(model, tokenizer, training, &labels, &names, settings)?;
    let test = Dataset::new(model, tokenizer, test, &labels, &names, settings)?;
    let test_count = test.classes.len() as f64;
    ensure!(test_count > 0.0, "there are no labels to test on");

    let sites: Vec<Site> = (0..=model.dims().layers).map(|depth| model.stream(depth)).collect();
    // There are two fits at each site, and a reading of each set.
    let stages = 2 * sites.len() as u64 + 2;
    let mut stages_done = 0;
    let mut advance = || {
        stages_done += 1;
        progress(stages_done.min(stages), stages);
        model.check_cancelled()
    };
    let kernels = model.kernels();
    let mut probes = Vec::new();
    let mut control_probes = Vec::new();
    let site_bytes = Matrix::bytes_for(labels.len(), width);
    // A fit holds its logits twice, and two vectors for each past step. Each site has two probes.
    let vectors = 2 * lbfgs::MEMORY + 8 + 2 * sites.len();
    let fit_bytes = 2 * Matrix::bytes_for(labels.len(), names.len())
        + vectors * names.len() * width * size_of::<f32>();
    let longest = training.sentences.iter().chain(&test.sentences).map(Vec::len).max().unwrap_or(0);
    let pass_bytes =
        model.memory_for_pass(longest) + sites.len() * Matrix::bytes_for(longest, width);
    let what = format!("a probe on {} labels", labels.len());
    model.check_memory(&what, fit_bytes + site_bytes + pass_bytes)?;
    let _fit = model.reserve(&what, fit_bytes)?;
    let affordable = model.room_for(crate::control::Purpose::MainTable, pass_bytes);
    for sites in sites.chunks((ACTIVATION_BYTES.min(affordable) / site_bytes).max(1)) {
        let _tables = model.reserve(&what, sites.len() * site_bytes)?;
        let mut tables: Vec<_> = sites.iter().map(|_| Matrix::zeros(labels.len(), width)).collect();
        training.read(model, sites, |span, site, row| tables[site][span].copy_from_slice(row))?;
        advance()?;
        for (&site, table) in sites.iter().zip(tables) {
            let features = Features::standardise(site, table)?;
            advance()?;
            probes.push(features.fit(kernels, &training.classes, &names, settings)?);
            advance()?;
            control_probes.push(features.fit(
                kernels,
                &training.control_classes,
                &names,
                settings,
            )?);
        }
    }

    let mut accuracy = vec![0.0; sites.len()];
    let mut control = vec![0.0; sites.len()];
    test.read(model, &sites, |span, site, row| {
        accuracy[site] += f64::from(probes[site].choose(kernels, row) == test.classes[span]);
        control[site] +=
            f64::from(control_probes[site].choose(kernels, row) == test.control_classes[span]);
    })?;
    advance()?;
    accuracy.iter_mut().chain(&mut control).for_each(|right| *right /= test_count);
    let commonest = (0..names.len()).max_by_key(|&class| training.count_of(class)).unwrap_or(0);
    let majority = test.count_of(commonest) as f64 / test_count;
    probes.iter_mut().for_each(|probe| probe.warnings = model.warnings().clone());
    Ok(Probes { probes, accuracy, control, majority, tested: test.classes.len() })
}

/// Sentences as tokens, with what is read from them.
#[derive(Default)]
struct Dataset {
    sentences: Vec<Vec<u32>>,
    /// For each sentence, the last token of each span.
    positions: Vec<Vec<usize>>,
    /// For each span, its label's index. A label that training lacks has one that is never chosen.
    classes: Vec<usize>,
    /// The same for the control task, in which each word type has a random label.
    control_classes: Vec<usize>,
}

impl Dataset {
    /// `training_labels` has the label of every training span, and `names` each of those once, sorted.
    fn new(
        model: &Model,
        tokenizer: &Tokenizer,
        sentences: &[Labelled],
        training_labels: &[&str],
        names: &[String],
        settings: &Probing,
    ) -> Result<Self> {
        let class_of = |label: &str| {
            names.binary_search_by(|name| name.as_str().cmp(label)).unwrap_or(usize::MAX)
        };
        let mut set = Self::default();
        for Labelled { text, spans, origin, .. } in sentences {
            let name_sentence = |error: Error| Error::Input(format!("{origin}: {error}"));
            let bytes = spans.iter().map(|(bytes, _)| bytes.clone());
            let (tokens, token_spans) =
                tokenizer.encode_spans(text, settings.bos, bytes).map_err(name_sentence)?;
            model.check_tokens(&tokens).map_err(name_sentence)?;
            set.sentences.push(tokens);
            set.positions.push(token_spans.iter().map(|span| span.end - 1).collect());
            for (bytes, label) in spans {
                let word = xxhash_rust::xxh3::xxh3_64(text[bytes.clone()].as_bytes());
                let drawn = Random::stream(settings.seed, word).below(training_labels.len());
                set.classes.push(class_of(label));
                set.control_classes.push(class_of(training_labels[drawn]));
            }
        }
        Ok(set)
    }

    fn count_of(&self, class: usize) -> usize {
        self.classes.iter().filter(|&&other| other == class).count()
    }

    /// Calls `each` with a span's index, a site's, and the values there.
    fn read(
        &self,
        model: &Model,
        sites: &[Site],
        mut each: impl FnMut(usize, usize, &[f32]),
    ) -> Result<()> {
        let mut positions_by_sentence = self.positions.iter();
        let mut span = 0;
        model.collect(&self.sentences, sites, |_, tables| {
            for &position in positions_by_sentence.next().into_iter().flatten() {
                for (site, table) in tables.iter().enumerate() {
                    each(span, site, &table[position]);
                }
                span += 1;
            }
            Ok(())
        })
    }
}
