//! One typed change, and the targets that it comes to on a model.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use super::{SiteName, Vectors, features::Features};
use crate::{
    Activations, At, Error, Example, Model, Result, Selection, Site, SiteKind, Subspace, Target,
    Verb, analysis::graph::Feature, error::ensure, text::read_vectors,
};

/// A change in the words `VERB SITE PARTS [key=value …]`.
///
/// | verb | what it does | its keys |
/// |---|---|---|
/// | `zero` | sets the values to zero | |
/// | `mean` | sets them to their [mean](Target::mean) over the prompts | |
/// | `corrupt` | sets them to those of the corrupt prompt | |
/// | `scale` | multiplies them | `by` |
/// | `add` | adds a vector | `file`, and maybe `by` and `from` |
/// | `project-out` | removes the part along a vector | `file`, and maybe `from` |
/// | `knockout` | keeps the queries from attending to some keys | `keys` |
///
/// The site is a [`SiteName`] and the parts are a [`Selection`]; or the site is [`Sites`](super::Sites),
/// which name their own layers. Every verb takes `at`, which like `keys` is an [`At`]. `file` holds
/// [`Vectors`], `from` takes a direction's vector from one layer for all, and `label` a probe's
/// direction toward that label. `by` may list several
/// factors: see [`doses`](super::doses).
///
/// In place of `file`, `vectors` holds a plain vector for each prompt of a task. `subspace` holds vectors
/// to whose span the change is [confined](Target::within). With it, `project-out` needs no `file`, and
/// `corrupt` may be called `interchange`.
///
/// `zero` and `scale` also take the site `feature`, whose parts are the nodes of an attribution graph,
/// such as `8_430_10`. They are neurons, unless `transcoders` names a set: see [`on_task`](Self::on_task).
///
/// ```
/// use residuum::{analysis::changes::Instruction, targets::Verb};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let targets = "scale neuron 0.5,1.0..3 by=2 at=-1".parse::<Instruction>()?.targets(&model)?;
/// assert_eq!((targets.len(), targets[0].verb()), (4, &Verb::Scale(2.0)));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Instruction {
    /// As it was typed, for messages.
    pub(super) text: String,
    pub(super) action: Action,
    pub(super) site: SiteName,
    /// `None` for a site that lies in no layer.
    pub(super) parts: Option<Selection>,
    pub(super) at: At,
    pub(super) subspace: Option<PathBuf>,
    /// At least one. A verb that takes none has the factor 1.
    pub(super) factors: Vec<f32>,
    /// What it came to, once it has been [settled](Self::settled).
    pub(super) targets: Option<Vec<Target>>,
}

#[derive(Clone, Debug)]
pub(super) enum Action {
    Zero,
    Mean,
    Corrupt,
    Scale,
    Add(VectorFile),
    ProjectOut(VectorFile),
    Knockout(At),
    /// Scales the nodes of an attribution graph.
    Features(Features),
    /// Whatever some targets do that were made without words.
    Given,
}

#[derive(Clone, Debug)]
pub(super) struct VectorFile {
    pub path: PathBuf,
    /// The layer whose vector serves every part. Without it, each takes its own layer's.
    pub layer: Option<usize>,
    /// If the file is a probe, the label whose direction is taken.
    pub label: Option<String>,
    /// The file's contents, if they have been read already.
    pub vectors: Option<Vectors>,
    /// Whether its rows are for the prompts, and not for the layers.
    pub is_by_prompt: bool,
}

impl Instruction {
    /// Some targets under a name, for a caller whose vectors are in memory and not in files.
    pub fn of_targets(name: &str, targets: Vec<Target>) -> Self {
        let (action, site, at) = (Action::Given, SiteName::default(), At::All);
        Self {
            text: name.into(),
            action,
            site,
            parts: None,
            at,
            subspace: None,
            factors: vec![1.0],
            targets: Some(targets),
        }
    }

    /// Parses the words of `add` or `project-out` but for `file` and `label`, which are those of some
    /// vectors. Their file is not read again, since it may be a pipe.
    ///
    /// # Errors
    /// If the words are no such instruction.
    pub fn with_vectors(words: &str, vectors: &Vectors) -> Result<Self> {
        let mut instruction: Self = format!("{words} file=-").parse()?;
        if let Action::Add(file) | Action::ProjectOut(file) = &mut instruction.action {
            file.path = vectors.path().into();
            file.vectors = Some(vectors.clone());
        }
        Ok(Self { text: format!("{words} {vectors}"), ..instruction })
    }

    /// The same change with its targets found, so that no file is read again. With a task, its means are
    /// taken too. A graph's nodes wait for their prompt unless that is the task.
    ///
    /// # Errors
    /// As for [`targets`](Self::targets) and [`Model::take_means`].
    pub fn settled(&self, model: &Model, task: Option<&[Example]>) -> Result<Self> {
        let targets = match task {
            None if self.names_nodes() => return Ok(self.clone()),
            None => self.targets(model)?,
            Some(task) => {
                model.unchanged().take_means(&self.clone().on_task(task).targets(model)?, task)?
            }
        };
        Ok(Self { targets: Some(targets), ..self.clone() })
    }

    /// Whether its targets have been found.
    pub fn is_settled(&self) -> bool {
        self.targets.is_some()
    }

    /// What `by` lists, or else just 1.
    pub fn factors(&self) -> &[f32] {
        &self.factors
    }

    /// The file that it reads, if any.
    pub fn file(&self) -> Option<&Path> {
        self.vector_file().map(|file| file.path.as_path())
    }

    /// The file of its subspace, if it has one.
    pub fn subspace_file(&self) -> Option<&Path> {
        self.subspace.as_deref()
    }

    /// The nodes that it scales, if its site is `feature`. Their positions count the
    /// beginning-of-text token that a graph's prompt starts with.
    pub fn features(&self) -> &[Feature] {
        if let Action::Features(features) = &self.action { &features.nodes } else { &[] }
    }

    /// Whether it has any such [`features`](Self::features).
    pub fn names_nodes(&self) -> bool {
        matches!(self.action, Action::Features(_))
    }

    /// The transcoders whose features those nodes are, unless they are neurons.
    pub fn transcoders(&self) -> Option<&Path> {
        let Action::Features(features) = &self.action else { return None };
        features.transcoders.as_deref()
    }

    /// The same change, for a task that may be the one prompt of a graph. Transcoders' features need that
    /// before they have [`targets`](Self::targets), since the unchanged model's run on it gives their
    /// activations.
    #[must_use]
    pub fn on_task(mut self, task: &[Example]) -> Self {
        if let (Action::Features(features), [only]) = (&mut self.action, task) {
            features.prompt = Some(only.clean.clone());
        }
        self
    }

    /// Whether it takes values from each example's corrupt prompt.
    pub fn needs_corrupt(&self) -> bool {
        let mut targets = self.targets.iter().flatten();
        matches!(self.action, Action::Corrupt)
            || targets.any(|target| *target.verb() == Verb::Source)
    }

    /// Whether it takes a mean over some prompts.
    pub fn takes_mean(&self) -> bool {
        matches!(self.action, Action::Mean)
    }

    /// One target for each part that is named.
    ///
    /// # Errors
    /// If the model has no such part, the file does not hold a vector that fits it, or `by` lists
    /// several factors.
    pub fn targets(&self, model: &Model) -> Result<Vec<Target>> {
        ensure!(
            self.factors.len() == 1,
            "\"{self}\" lists several factors, which only `generate` and `intervene` compare"
        );
        Ok(self.targets_by_factor(model)?.swap_remove(0))
    }

    pub(super) fn targets_by_factor(&self, model: &Model) -> Result<Vec<Vec<Target>>> {
        let find = || {
            if let Some(targets) = &self.targets {
                return Ok(vec![targets.clone()]);
            }
            if let Action::Features(features) = &self.action {
                return features.targets_by_factor(model, &self.factors);
            }
            let parts = self.parts_in(model)?;
            let [by_layer, by_prompt] =
                [false, true].map(|is| self.vector_file().filter(|file| file.is_by_prompt == is));
            let vectors = by_layer.map(|file| file.read(model)).transpose()?;
            let by_prompt = by_prompt.map(|file| read_vectors(&file.path)).transpose()?;
            let subspace = self
                .subspace
                .as_ref()
                .map(|path| Subspace::of(read_vectors(path)?.rows()))
                .transpose()?;
            if let Some((file, vectors)) = self.vector_file().zip(vectors.as_ref()) {
                vectors.check_length(&parts, file.layer)?;
            }
            let targets_at = |&factor: &f32| {
                let target = |&part| {
                    let target = self.target(part, factor, vectors.as_ref(), by_prompt.as_ref())?;
                    Ok(subspace.iter().cloned().fold(target, Target::within))
                };
                let targets = parts.iter().map(target).collect::<Result<Vec<_>>>()?;
                // This refuses a vector of the wrong width here, where the instruction can be named.
                model.unchanged().under(targets.clone())?;
                Ok(targets)
            };
            self.factors.iter().map(targets_at).collect::<Result<_>>()
        };
        find().map_err(|error| match error {
            Error::Input(problem) => Error::Input(format!("\"{self}\": {problem}")),
            other => other,
        })
    }

    /// The vector for one part. It is empty if the verb takes none.
    fn vector<'v>(
        &self,
        site: Site,
        member: Option<usize>,
        vectors: Option<&'v Vectors>,
    ) -> Result<&'v [f32]> {
        let Some((file, vectors)) = self.vector_file().zip(vectors) else { return Ok(&[]) };
        vectors.for_site(site, member, file.layer)
    }

    fn vector_file(&self) -> Option<&VectorFile> {
        match &self.action {
            Action::Add(file) | Action::ProjectOut(file) => Some(file),
            _ => None,
        }
    }

    /// Each site, with one of its heads or neurons unless it is changed whole.
    fn parts_in(&self, model: &Model) -> Result<Vec<(Site, Option<usize>)>> {
        let dims = model.dims();
        let is_knockout = matches!(self.action, Action::Knockout(_));
        let kind = if is_knockout { SiteKind::Scores } else { self.site.kind() };
        let Some(parts) = &self.parts else { return Ok(vec![(kind.at(0), None)]) };
        ensure!(
            kind.at(0).members(dims).is_some() || !parts.has_members(),
            "{} takes layers, such as 3..6; the sites `head` and `neuron` take parts such as 9.6",
            self.site
        );
        let parts = parts.clone().having(kind, model);
        // A vector for the heads' results is as wide as the stream, and goes to each head.
        if kind == SiteKind::AttnResult && self.file().is_some() && !parts.has_members() {
            let heads = parts.members_at(kind, dims)?.into_iter();
            return Ok(heads.map(|(layer, head)| (kind.at(layer), Some(head))).collect());
        }
        let parts = parts.parts_at(kind, dims)?;
        Ok(parts.into_iter().map(|(layer, member)| (kind.at(layer), member)).collect())
    }

    fn target(
        &self,
        (site, member): (Site, Option<usize>),
        factor: f32,
        vectors: Option<&Vectors>,
        by_prompt: Option<&Activations>,
    ) -> Result<Target> {
        let with_vector = |vector: &[f32]| {
            let scaled: Vec<f32> = vector.iter().map(|x| x * factor).collect();
            ensure!(
                scaled.iter().all(|x| x.is_finite()),
                "the vector times {factor} is not finite in f32"
            );
            let verb = if matches!(self.action, Action::Add(_)) {
                Target::steer
            } else {
                Target::project_out
            };
            Ok(verb(Target::new(site), scaled))
        };
        let whole = match &self.action {
            Action::Zero => Target::new(site).zero(),
            Action::Mean => Target::new(site).mean(),
            Action::Corrupt | Action::Given => Target::new(site),
            Action::Scale | Action::Features(_) => Target::new(site).scale(factor),
            Action::Add(_) | Action::ProjectOut(_) => match by_prompt {
                Some(rows) => {
                    let verbs = rows.rows().map(|row| Ok(with_vector(row)?.verb().clone()));
                    Target::new(site).by_prompt(verbs.collect::<Result<Vec<_>>>()?)
                }
                None => with_vector(self.vector(site, member, vectors)?)?,
            },
            Action::Knockout(keys) => Target::knockout(site.layer().unwrap_or(0), keys.clone()),
        };
        let target = match member {
            Some(neuron) if site.kind().has_neurons() => whole.neuron(neuron),
            Some(head) => whole.head(head),
            None => whole,
        };
        Ok(target.at(self.at.clone()))
    }
}

impl VectorFile {
    fn read(&self, model: &Model) -> Result<Vectors> {
        self.vectors
            .clone()
            .map_or_else(|| Vectors::read(&self.path, self.label.as_deref(), model), Ok)
    }
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.text)
    }
}
