//! A change to a site's values during a pass.

use std::{borrow::Cow, fmt, ops::Range, sync::Arc};

use super::Activations;
use crate::{Dims, Model, Result, Site, SiteKind, error::ensure};

/// A change to one site: by default to all of it, at every position.
///
/// Any number can be given together. Those at one site apply in the order given.
///
/// ```
/// use residuum::{Intervention, SiteKind};
///
/// let ablation = Intervention::zero(SiteKind::Z.at(9)).head(6).at([-1]);
/// let louder = Intervention::custom(SiteKind::MlpPost.at(3), |_, neuron| neuron[0] *= 2.0).neuron(120);
/// ```
///
/// A vector, for [`replace`](Self::replace) or [`add`](Self::add), is as wide as the chosen head or
/// neuron, or as the whole site. For a pattern it is one weight for each key, and serves every head.
/// A query's weights on masked keys stay zero, and nothing is normalised again.
#[derive(Clone, Debug)]
#[must_use]
pub struct Intervention<'a> {
    pub(crate) site: Site,
    pub(crate) part: Part,
    pub(crate) positions: Positions,
    action: Action<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Whole,
    Head(usize),
    Neuron(usize),
}

#[derive(Clone, Debug)]
pub(crate) enum Positions {
    Range(Range<usize>),
    /// Negative ones count from the prompt's end.
    List(Vec<isize>),
}

#[derive(Clone)]
enum Action<'a> {
    Zero,
    Replace(Cow<'a, [f32]>),
    Patch(&'a Activations),
    Add(Cow<'a, [f32]>),
    ProjectOut(Cow<'a, [f32]>),
    Custom(Arc<Closure<'a>>),
}

type Closure<'a> = dyn Fn(usize, &mut [f32]) + Send + Sync + 'a;

impl<'a> Intervention<'a> {
    fn new(site: Site, action: Action<'a>) -> Self {
        Self { site, part: Part::Whole, positions: Positions::Range(0..usize::MAX), action }
    }

    /// Sets the values to zero.
    pub fn zero(site: Site) -> Self {
        Self::new(site, Action::Zero)
    }

    /// Sets the values to their mean over every token of some prompts, which are run to find it.
    ///
    /// # Errors
    /// If there are no prompts, one does not fit the model, or the site is a pattern.
    pub fn mean<P: AsRef<[u32]>>(site: Site, model: &Model, prompts: &[P]) -> Result<Self> {
        let prompts: Vec<_> = prompts.iter().map(AsRef::as_ref).collect();
        let mean = super::mean::over_tokens(model, &[site], &prompts)?.swap_remove(0);
        Ok(Self::replace(site, mean.values))
    }

    /// Sets the values to one vector at each position.
    pub fn replace(site: Site, vector: impl Into<Cow<'a, [f32]>>) -> Self {
        Self::new(site, Action::Replace(vector.into()))
    }

    /// Sets the values at each position to those of the same position in `source`, usually the same
    /// site of another prompt's [`Trace`](crate::Trace).
    pub fn patch(site: Site, source: &'a Activations) -> Self {
        Self::new(site, Action::Patch(source))
    }

    /// Adds a vector at each position: steering.
    pub fn add(site: Site, vector: impl Into<Cow<'a, [f32]>>) -> Self {
        Self::new(site, Action::Add(vector.into()))
    }

    /// Removes the part along a direction, which is as wide as the chosen head or else the site.
    /// A direction of zeros removes nothing.
    pub fn project_out(site: Site, direction: impl Into<Cow<'a, [f32]>>) -> Self {
        Self::new(site, Action::ProjectOut(direction.into()))
    }

    /// Lets a closure change the values, given the position: those of the chosen head or neuron, or
    /// else the site's whole row. For a pattern it is called for each
    /// head, with the weights on the keys from 0 to the query's own.
    ///
    /// The closure must depend only on its arguments. It is called from any thread, not at all for
    /// a position that the result does not need, and sometimes twice for one that it does.
    pub fn custom(site: Site, change: impl Fn(usize, &mut [f32]) + Send + Sync + 'a) -> Self {
        Self::new(site, Action::Custom(Arc::new(change)))
    }

    /// Changes only one head: a key-value head, for keys and values. A second call replaces the
    /// first: each head takes an intervention of its own.
    pub fn head(self, head: usize) -> Self {
        Self { part: Part::Head(head), ..self }
    }

    /// Changes only one neuron of an MLP's `MlpPre` or `MlpPost`.
    pub fn neuron(self, neuron: usize) -> Self {
        Self { part: Part::Neuron(neuron), ..self }
    }

    /// Changes only these positions. Negative ones count from the prompt's end: −1 is its last token.
    /// They are signed, so a range up to a length is `2..len as isize`.
    pub fn at(self, positions: impl IntoIterator<Item = isize>) -> Self {
        Self { positions: Positions::List(positions.into_iter().collect()), ..self }
    }

    /// Refuses what does not fit a run of `len` tokens, of which the first `prompt` are its prompt.
    pub(crate) fn check(&self, model: &Model, prompt: usize, len: usize) -> Result<()> {
        let (site, dims) = (self.site, model.dims());
        self.part.check(model, site)?;
        if let Positions::List(list) = &self.positions {
            list.iter().try_for_each(|&position| resolve(position, prompt, len).map(drop))?;
        }
        let (width, own) = (site.kind.width(dims, len), self.part.columns(site, dims).len());
        match &self.action {
            Action::ProjectOut(vector) => {
                ensure!(
                    site.kind != SiteKind::Pattern,
                    "a pattern has no direction to project out"
                );
                let found = vector.len();
                ensure!(found == own, "a direction for {site} needs {own} values, not {found}");
            }
            Action::Replace(vector) | Action::Add(vector) if site.kind == SiteKind::Pattern => {
                ensure!(
                    vector.len() == len,
                    "a vector for {site} needs {len} weights, one for each key, not {}",
                    vector.len()
                );
            }
            Action::Replace(vector) | Action::Add(vector) => {
                let found = vector.len();
                ensure!(
                    found == own || found == width,
                    "a vector for {site} needs {own} values, not {found}"
                );
            }
            Action::Patch(source) => {
                let (found, positions) = (source.width, source.positions());
                let width = site.kind.width(dims, positions);
                ensure!(
                    found == width,
                    "a patch for {site} needs rows of {width} values, not {found}"
                );
                let last = self.positions(prompt, len).max();
                ensure!(
                    last < Some(positions),
                    "the patch for {site} has {positions} positions, and the run has {len}"
                );
            }
            Action::Zero | Action::Custom(_) => {}
        }
        Ok(())
    }

    /// The positions that are changed in a run of `len` tokens.
    pub(crate) fn positions(&self, prompt: usize, len: usize) -> impl Iterator<Item = usize> {
        let (range, list) = match &self.positions {
            Positions::Range(range) => (range.start..range.end.min(len), &[][..]),
            Positions::List(list) => (0..0, &list[..]),
        };
        range.chain(
            list.iter()
                .filter_map(move |&position| absolute(position, prompt))
                .filter(move |&p| p < len),
        )
    }

    pub(crate) fn covers(&self, position: usize, prompt: usize) -> bool {
        match &self.positions {
            Positions::Range(range) => range.contains(&position),
            Positions::List(list) => {
                list.iter().any(|&listed| absolute(listed, prompt) == Some(position))
            }
        }
    }

    pub(crate) fn covers_head(&self, head: usize) -> bool {
        self.part == Part::Whole || self.part == Part::Head(head)
    }

    /// Whether the site's own value at a changed position is never looked at.
    pub(crate) fn overwrites(&self) -> bool {
        self.part == Part::Whole
            && matches!(self.action, Action::Zero | Action::Replace(_) | Action::Patch(_))
    }

    /// Whether a gradient can pass back through this change.
    pub(crate) fn has_slope(&self) -> bool {
        self.site.kind != SiteKind::Pattern && !matches!(self.action, Action::Custom(_))
    }

    /// Turns the gradient of a changed row into that of the row before the change.
    pub(crate) fn block(&self, dims: &Dims, grad: &mut [f32]) {
        match self.action {
            Action::Add(_) | Action::Custom(_) => {}
            // A projection is its own transpose.
            Action::ProjectOut(_) => self.apply(dims, 0, grad),
            _ => grad[self.part.columns(self.site, dims)].fill(0.0),
        }
    }

    /// Applies the change to a position's row of any site but a pattern.
    pub(crate) fn apply(&self, dims: &Dims, position: usize, row: &mut [f32]) {
        let (columns, width) = (self.part.columns(self.site, dims), row.len());
        self.act(position, &mut row[columns.clone()], |given, _| {
            if given == width { columns.start } else { 0 }
        });
    }

    /// Applies the change to one head's weights on the keys up to the query's own.
    pub(crate) fn apply_to_pattern(&self, dims: &Dims, head: usize, weights: &mut [f32]) {
        if self.covers_head(head) {
            self.act(
                weights.len() - 1,
                weights,
                |given, patch| if patch { given / dims.heads * head } else { 0 },
            );
        }
    }

    /// `start` finds the first value to use, from how many are given and whether they are a patch's.
    fn act(&self, position: usize, values: &mut [f32], start: impl Fn(usize, bool) -> usize) {
        let len = values.len();
        match &self.action {
            Action::Zero => values.fill(0.0),
            Action::Replace(vector) => {
                values.copy_from_slice(&vector[start(vector.len(), false)..][..len])
            }
            Action::Patch(source) => {
                values.copy_from_slice(&source.row(position)[start(source.width, true)..][..len])
            }
            Action::Add(vector) => {
                values
                    .iter_mut()
                    .zip(&vector[start(vector.len(), false)..])
                    .for_each(|(value, step)| *value += step);
            }
            Action::ProjectOut(direction) => {
                let dot = |with: &[f32]| -> f64 {
                    with.iter().zip(&**direction).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
                };
                let along = dot(values) / dot(direction).max(f64::MIN_POSITIVE);
                for (value, &step) in values.iter_mut().zip(&**direction) {
                    *value = (f64::from(*value) - along * f64::from(step)) as f32;
                }
            }
            Action::Custom(change) => change(position, values),
        }
    }
}

impl Model {
    pub(crate) fn check_head(&self, (layer, head): (usize, usize)) -> Result<()> {
        Part::Head(head).check(self, SiteKind::Z.at(layer))
    }
}

impl Part {
    pub fn check(self, model: &Model, site: Site) -> Result<()> {
        model.check_site(site)?;
        let dims = model.dims();
        match (self, site.kind.heads(dims)) {
            (Self::Whole, _) => {}
            (Self::Head(head), Some(heads)) => {
                ensure!(head < heads, "there is no head {head}: {site} has {heads} heads")
            }
            (Self::Head(_), None) => ensure!(false, "{site} is not divided into heads"),
            (Self::Neuron(neuron), _) => {
                ensure!(
                    matches!(site.kind, SiteKind::MlpPre | SiteKind::MlpPost),
                    "{site} has no neurons"
                );
                ensure!(
                    neuron < dims.d_mlp,
                    "there is no neuron {neuron}: {site} has {} neurons",
                    dims.d_mlp
                );
            }
        }
        Ok(())
    }

    /// Where this part lies in a row of any site but a pattern.
    fn columns(self, site: Site, dims: &Dims) -> Range<usize> {
        match self {
            Self::Whole => 0..site.kind.width(dims, 0),
            Self::Head(head) => dims.columns(head),
            Self::Neuron(neuron) => neuron..neuron + 1,
        }
    }
}

fn absolute(position: isize, prompt: usize) -> Option<usize> {
    if position < 0 { prompt.checked_add_signed(position) } else { Some(position.unsigned_abs()) }
}

/// A position counted from the start, in a run of `len` tokens whose first `prompt` are its prompt.
pub(crate) fn resolve(position: isize, prompt: usize, len: usize) -> Result<usize> {
    absolute(position, prompt).filter(|&found| found < len).ok_or_else(|| {
        crate::Error::Input(format!("there is no position {position} among {len} tokens"))
    })
}

impl fmt::Debug for Action<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Zero => "Zero",
            Self::Replace(_) => "Replace",
            Self::Patch(_) => "Patch",
            Self::Add(_) => "Add",
            Self::ProjectOut(_) => "ProjectOut",
            Self::Custom(_) => "Custom",
        })
    }
}
