//! A change to a site's values during a pass.

use std::{borrow::Cow, fmt, sync::Arc};

use super::{
    activations::{Activations, same_bits},
    positions::Positions,
};
use crate::{
    Dims, Model, Result, Site, SiteKind,
    error::ensure,
    limits,
    model::{Part, Parts, Subspace},
};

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
/// A query's weights on masked keys stay zero, and nothing is normalised again. Scores are changed
/// in the same way, before the softmax; their masked keys stay masked.
#[derive(Clone, Debug)]
#[must_use]
pub struct Intervention<'a> {
    pub(in crate::engine) site: Site,
    pub(in crate::engine) part: Part,
    pub(in crate::engine) positions: Positions,
    action: Action<'a>,
    pub(in crate::engine) subspace: Option<Subspace>,
    /// Whether it is one of the model's own changes, which no run can undo.
    pub(in crate::engine) is_standing: bool,
}

#[derive(Clone)]
enum Action<'a> {
    Zero,
    Replace(Cow<'a, [f32]>),
    Patch(Activations),
    /// With each position that is changed, rising, and the table's row for it.
    PatchPairs(Activations, Arc<[[usize; 2]]>),
    /// A row for the first position, and one for all the others if any prompt had them.
    Mean(Activations),
    Add(Cow<'a, [f32]>),
    AddEach(Activations),
    Scale(f32),
    ProjectOut(Cow<'a, [f32]>),
    /// The keys whose scores become minus infinity.
    Knockout(Arc<[usize]>),
    /// The pass computes the row from these weights, so nothing is left to do to it.
    Swap(Arc<Parts>),
    Custom(Arc<Closure<'a>>),
    /// What a trace remembers of a closure, which it cannot keep.
    PastClosure,
}

type Closure<'a> = dyn Fn(usize, &mut [f32]) + Send + Sync + 'a;

impl<'a> Intervention<'a> {
    fn new(site: Site, action: Action<'a>) -> Self {
        Self {
            site,
            part: Part::Whole,
            positions: Positions::ALL,
            action,
            subspace: None,
            is_standing: false,
        }
    }

    /// Sets the values to zero.
    pub fn zero(site: Site) -> Self {
        Self::new(site, Action::Zero)
    }

    /// Sets the values to one vector at each position.
    pub fn replace(site: Site, vector: impl Into<Cow<'a, [f32]>>) -> Self {
        Self::new(site, Action::Replace(vector.into()))
    }

    /// Sets the values at each position to those of the same position in `source`, usually the same
    /// site of another prompt's [`Trace`](crate::Trace).
    pub fn patch(site: Site, source: &'a Activations) -> Self {
        Self::new(site, Action::Patch(source.clone()))
    }

    /// Sets the values at the first position of each pair to those of `source` at the second.
    /// [`Example::pairs`](crate::Example::pairs) finds such pairs in prompts of any lengths.
    pub fn patch_pairs(
        site: Site,
        source: &'a Activations,
        pairs: impl IntoIterator<Item = [usize; 2]>,
    ) -> Self {
        let mut pairs = Vec::from_iter(pairs.into_iter().take(limits::CONTEXT + 1));
        pairs.sort_by_key(|pair| pair[0]);
        let positions =
            Positions::of(pairs.iter().map(|pair| pair[0].try_into().unwrap_or(isize::MAX)));
        Self { positions, ..Self::new(site, Action::PatchPairs(source.clone(), pairs.into())) }
    }

    /// Sets the values to the rows of [`Verb::Averaged`](crate::Verb::Averaged).
    pub(in crate::engine) fn averaged(site: Site, rows: Activations) -> Self {
        Self::new(site, Action::Mean(rows))
    }

    /// Adds a vector at each position: steering.
    pub fn add(site: Site, vector: impl Into<Cow<'a, [f32]>>) -> Self {
        Self::new(site, Action::Add(vector.into()))
    }

    /// Adds to each position its own row of a table that has the site's shape, such as noise.
    pub fn add_each(site: Site, rows: Activations) -> Self {
        Self::new(site, Action::AddEach(rows))
    }

    /// Multiplies the values by a factor.
    pub fn scale(site: Site, factor: f32) -> Self {
        Self::new(site, Action::Scale(factor))
    }

    /// Removes the part along a direction, which is as wide as the chosen head or else the site.
    /// A direction of zeros removes nothing.
    pub fn project_out(site: Site, direction: impl Into<Cow<'a, [f32]>>) -> Self {
        Self::new(site, Action::ProjectOut(direction.into()))
    }

    /// Keeps a layer's queries from attending to the keys at some positions, by setting their
    /// scores to minus infinity: attention knockout (Geva et al. 2023). The other keys share the
    /// weight, and a query that is left with none gets zeros. Gradients pass through it.
    ///
    /// ```
    /// use residuum::{Intervention, Model, Run, SiteKind};
    ///
    /// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
    /// let pattern = SiteKind::Pattern.at(1);
    /// let knockout = Intervention::knockout(1, [0, 1]).head(0).at([-1]);
    /// let output = model.run(Run::new(&[5, 17, 42]).with(knockout).read(pattern))?;
    /// assert_eq!(output.reads()[0][2][..3], [0.0, 0.0, 1.0]);
    /// # Ok::<(), residuum::Error>(())
    /// ```
    pub fn knockout(layer: usize, keys: impl IntoIterator<Item = usize>) -> Self {
        // A range without an end is cut where it is sure to be refused.
        let keys = keys.into_iter().take(limits::CONTEXT + 1).collect();
        Self::new(SiteKind::Scores.at(layer), Action::Knockout(keys))
    }

    /// Computes a projection's output from another model's weights and bias. The site is one of a
    /// layer's [`matrices`](crate::weights::Block::matrices). Such a run cannot be recorded, since
    /// terms and gradients of its trace would be taken with the wrong weights.
    ///
    /// ```
    /// use residuum::{Intervention, Model, Run, SiteKind};
    ///
    /// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
    /// # let tuned = model.clone();
    /// let trace = model.trace(&[5, 17, 42])?;
    /// let w_v = Intervention::swap_weights(SiteKind::V.at(1), &tuned);
    /// let logits = model.run(Run::resume(&trace).with(w_v))?;
    /// # Ok::<(), residuum::Error>(())
    /// ```
    pub fn swap_weights(site: Site, other: &Model) -> Self {
        Self::new(site, Action::Swap(other.parts.clone()))
    }

    /// The model whose weights it swaps in, if that is what it does.
    pub(in crate::engine) fn swapped_in(&self) -> Option<&Arc<Parts>> {
        if let Action::Swap(other) = &self.action { Some(other) } else { None }
    }

    /// Lets a closure change the values, given the position: those of the chosen head or neuron, or
    /// else the site's whole row. For a pattern it is called for each
    /// head, with the weights on the keys from 0 to the query's own.
    ///
    /// The closure must depend only on its arguments. It is called from any thread, not at all for
    /// a position that the result does not need, and sometimes twice for one that it does. A
    /// [`Sequence`](crate::Sequence) calls it once for each position, so there it may have state.
    pub fn custom(site: Site, change: impl Fn(usize, &mut [f32]) + Send + Sync + 'a) -> Self {
        Self::new(site, Action::Custom(Arc::new(change)))
    }

    /// Changes only one head: a key-value head, for keys and values. A second call replaces the
    /// first: each head takes an intervention of its own.
    pub fn head(self, head: usize) -> Self {
        Self { part: Part::Head(head), ..self }
    }

    /// Changes only one neuron of an MLP's `MlpPre`, `MlpLinear` or `MlpPost`.
    pub fn neuron(self, neuron: usize) -> Self {
        Self { part: Part::Neuron(neuron), ..self }
    }

    /// Changes only these positions. Negative ones count from the prompt's end: −1 is its last token.
    /// They are signed, so a range up to a length is `2..len as isize`. A range without an end, such
    /// as `2..`, goes on to the last token, and through any that are generated.
    pub fn at(self, positions: impl IntoIterator<Item = isize>) -> Self {
        Self { positions: Positions::of(positions), ..self }
    }

    /// Changes only the values' part in a subspace. See [`Target::within`](crate::Target::within).
    pub fn within(self, subspace: Subspace) -> Self {
        Self { subspace: Some(subspace), ..self }
    }

    /// The site that is changed.
    pub fn site(&self) -> Site {
        self.site
    }

    /// Refuses what does not fit a run of `len` tokens.
    pub(in crate::engine) fn check(
        &self,
        model: &Model,
        prompt_len: usize,
        len: usize,
    ) -> Result<()> {
        self.check_places(model, prompt_len, len)?;
        self.check_action(model.dims(), prompt_len, len)
    }

    /// Refuses a site, a part, a position or a key that such a run lacks.
    pub(in crate::engine) fn check_places(
        &self,
        model: &Model,
        prompt_len: usize,
        len: usize,
    ) -> Result<()> {
        model.check_part(self.site, self.part)?;
        self.positions.check(prompt_len, len)?;
        if let Action::Knockout(keys) = &self.action {
            for &key in keys.iter() {
                ensure!(key < len, "there is no key at position {key} among {len} tokens");
            }
        }
        Ok(())
    }

    pub(in crate::engine) fn check_action(
        &self,
        dims: &Dims,
        prompt_len: usize,
        len: usize,
    ) -> Result<()> {
        let site = self.site;
        let part_width = self.part.columns(site, dims).len();
        if let Some(subspace) = &self.subspace {
            ensure!(!site.kind.has_keys(), "a pattern has no subspace to change");
            ensure!(
                subspace.width() == part_width,
                "a subspace of {site} needs vectors of {part_width} values, not {}",
                subspace.width()
            );
        }
        match &self.action {
            Action::PatchPairs(source, pairs) => {
                ensure!(
                    !site.kind.has_keys(),
                    "{site} has a value for each key, so it can be patched only between prompts whose positions are the same"
                );
                let (width, positions) = (site.width(dims, 0), source.positions());
                ensure!(
                    source.width() == width,
                    "a patch for {site} needs rows of {width} values, not {}",
                    source.width()
                );
                let has_row =
                    |position| paired_with(pairs, position).is_some_and(|row| row < positions);
                ensure!(
                    self.positions.iter(prompt_len, len).all(has_row),
                    "the patch for {site} has no row for some of its positions, among its {positions}"
                );
            }
            Action::ProjectOut(direction) => {
                ensure!(!site.kind.has_keys(), "a pattern has no direction to project out");
                ensure!(
                    direction.len() == part_width,
                    "a direction for {site} needs {part_width} values, not {}",
                    direction.len()
                );
            }
            Action::Replace(vector) | Action::Add(vector) if site.kind.has_keys() => {
                ensure!(
                    vector.len() == len,
                    "a vector for {site} needs {len} weights, one for each key, not {}",
                    vector.len()
                );
            }
            Action::Replace(vector) | Action::Add(vector) => {
                ensure!(
                    vector.len() == part_width || vector.len() == site.width(dims, len),
                    "a vector for {site} needs {part_width} values, not {}",
                    vector.len()
                );
            }
            Action::Patch(source) | Action::AddEach(source) => {
                let positions = source.positions();
                let width = site.width(dims, positions);
                ensure!(
                    source.width() == width,
                    "a patch for {site} needs rows of {width} values, not {}",
                    source.width()
                );
                ensure!(
                    self.positions.iter(prompt_len, len).all(|position| position < positions),
                    "the patch for {site} has {positions} positions, and the run has {len}"
                );
            }
            Action::Mean(rows) => ensure!(
                rows.positions() > 1 || self.positions.iter(prompt_len, len).all(|at| at == 0),
                "{site} has no mean after the first position, since its prompts are one token each"
            ),
            Action::Swap(_) => ensure!(
                false,
                "swapped weights, as at {site}, hold only in a run that is not recorded; they can be \
                 measured, but not estimated or generated under"
            ),
            Action::PastClosure => ensure!(
                false,
                "the trace was recorded under a closure at {site}, which it could not keep, \
                 so nothing can be recomputed from it; give the closure to a new run instead"
            ),
            Action::Zero | Action::Scale(_) | Action::Knockout(_) | Action::Custom(_) => {}
        }
        Ok(())
    }

    /// A copy that borrows nothing, for a trace to remember.
    pub(in crate::engine) fn to_owned(&self, prompt_len: usize) -> Intervention<'static> {
        let action = match &self.action {
            Action::Zero => Action::Zero,
            Action::Replace(vector) => Action::Replace(vector.to_vec().into()),
            Action::Patch(source) => Action::Patch(source.clone()),
            Action::PatchPairs(source, pairs) => Action::PatchPairs(source.clone(), pairs.clone()),
            Action::Mean(rows) => Action::Mean(rows.clone()),
            Action::Add(vector) => Action::Add(vector.to_vec().into()),
            Action::AddEach(rows) => Action::AddEach(rows.clone()),
            Action::Scale(factor) => Action::Scale(*factor),
            Action::ProjectOut(direction) => Action::ProjectOut(direction.to_vec().into()),
            Action::Knockout(keys) => Action::Knockout(keys.clone()),
            Action::Swap(other) => Action::Swap(other.clone()),
            Action::Custom(_) | Action::PastClosure => Action::PastClosure,
        };
        let positions = self.positions.counted_from_start(prompt_len);
        let Self { site, part, is_standing, .. } = *self;
        Intervention { site, part, positions, action, subspace: self.subspace.clone(), is_standing }
    }

    pub(in crate::engine) fn standing(self) -> Self {
        Self { is_standing: true, ..self }
    }

    /// Whether the site's own value at a changed position is never looked at.
    pub(in crate::engine) fn overwrites(&self) -> bool {
        // The attention kernel computes a pattern before it lets anything change it.
        self.part == Part::Whole
            && self.subspace.is_none()
            && !self.site.kind.has_keys()
            && matches!(
                self.action,
                Action::Zero
                    | Action::Replace(_)
                    | Action::Patch(_)
                    | Action::PatchPairs(..)
                    | Action::Mean(_)
            )
    }

    /// Whether two surely do the same to a row that both apply to.
    pub(in crate::engine) fn acts_like(&self, other: &Self) -> bool {
        use Action::*;
        let is_same_action = match (&self.action, &other.action) {
            (Zero, Zero) => true,
            (Replace(a), Replace(b)) | (Add(a), Add(b)) | (ProjectOut(a), ProjectOut(b)) => {
                same_bits(a, b)
            }
            (Patch(a), Patch(b)) | (Mean(a), Mean(b)) | (AddEach(a), AddEach(b)) => {
                a.width() == b.width() && same_bits(a.as_slice(), b.as_slice())
            }
            (PatchPairs(a, of_a), PatchPairs(b, of_b)) => {
                of_a == of_b && same_bits(a.as_slice(), b.as_slice())
            }
            (Scale(a), Scale(b)) => a.to_bits() == b.to_bits(),
            (Knockout(a), Knockout(b)) => a == b,
            _ => false,
        };
        is_same_action
            && (self.site, self.part, &self.subspace) == (other.site, other.part, &other.subspace)
    }

    pub(in crate::engine) fn is_closure(&self) -> bool {
        matches!(self.action, Action::Custom(_) | Action::PastClosure)
    }

    /// Turns the gradient of a changed row into that of the row before the change.
    pub(in crate::engine) fn apply_backward(&self, dims: &Dims, gradient: &mut [f32]) {
        self.act_backward(&mut gradient[self.part.columns(self.site, dims)]);
    }

    /// The same for one head's scores on the keys up to the query's own.
    pub(in crate::engine) fn apply_backward_to_keys(&self, head: usize, gradient: &mut [f32]) {
        if self.part.covers_head(head) {
            self.act_backward(gradient);
        }
    }

    fn act_backward(&self, gradient: &mut [f32]) {
        let Some(subspace) = &self.subspace else { return self.act_backward_everywhere(gradient) };
        // The part outside the subspace passes as it is, and the part inside goes back through the action.
        let mut inside = vec![0.0; gradient.len()];
        subspace.take_from(gradient, &mut inside);
        gradient.iter_mut().zip(&inside).for_each(|(x, inside)| *x -= inside);
        self.act_backward_everywhere(&mut inside);
        add(gradient, &inside);
    }

    fn act_backward_everywhere(&self, gradient: &mut [f32]) {
        match &self.action {
            Action::Add(_) | Action::AddEach(_) => {}
            Action::Swap(_) => unreachable!("no trace has swapped weights"),
            // The backward pass has refused any closure that a wanted gradient would have to cross.
            Action::Custom(_) | Action::PastClosure => {}
            // Each of these is its own transpose.
            Action::Scale(_) | Action::ProjectOut(_) => self.act(0, gradient, |_| 0, |_| 0),
            Action::Zero
            | Action::Replace(_)
            | Action::Patch(_)
            | Action::PatchPairs(..)
            | Action::Mean(_) => gradient.fill(0.0),
            Action::Knockout(keys) => fill_keys(gradient, keys, 0.0),
        }
    }

    /// Applies the change to one position's row.
    pub(in crate::engine) fn apply(&self, dims: &Dims, position: usize, row: &mut [f32]) {
        if self.site.kind.has_keys() {
            let keys = row.len() / dims.of_layer(self.site.layer).heads;
            for (head, weights) in row.chunks_mut(keys).enumerate() {
                self.apply_to_keys(dims, head, &mut weights[..=position]);
            }
            return;
        }
        self.apply_to_part(dims, position, &mut row[self.part.columns(self.site, dims)]);
    }

    /// Changes the values of its own head or neuron, or the whole row if it has neither.
    pub(in crate::engine) fn apply_to_part(&self, dims: &Dims, position: usize, part: &mut [f32]) {
        let (start, len) = (self.part.columns(self.site, dims).start, part.len());
        // A vector is as wide as either the part or the whole row.
        let start_in_vector = |vector_len| if vector_len == len { 0 } else { start };
        let act = |values: &mut [f32]| self.act(position, values, start_in_vector, |_| start);
        let Some(subspace) = &self.subspace else { return act(part) };
        let mut changed = part.to_vec();
        act(&mut changed);
        subspace.take_from(&changed, part);
    }

    /// Applies the change to one head's weights on the keys up to the query's own.
    pub(in crate::engine) fn apply_to_keys(&self, dims: &Dims, head: usize, weights: &mut [f32]) {
        if self.part.covers_head(head) {
            let position = weights.len() - 1;
            let heads = dims.of_layer(self.site.layer).heads;
            self.act(position, weights, |_| 0, |table_width| table_width / heads * head);
        }
    }

    /// Changes `values`. Each closure takes the width of what the user gave, a vector or a table's
    /// row, and says where in it the values to be used begin.
    fn act(
        &self,
        position: usize,
        values: &mut [f32],
        start_in_vector: impl Fn(usize) -> usize,
        start_in_table: impl Fn(usize) -> usize,
    ) {
        let len = values.len();
        match &self.action {
            Action::Zero => values.fill(0.0),
            Action::Replace(vector) => {
                values.copy_from_slice(&vector[start_in_vector(vector.len())..][..len]);
            }
            Action::Patch(table) => {
                values.copy_from_slice(&table[position][start_in_table(table.width())..][..len]);
            }
            Action::PatchPairs(table, pairs) => {
                let row =
                    paired_with(pairs, position).expect("each position was checked for a row");
                values.copy_from_slice(&table[row][start_in_table(table.width())..][..len]);
            }
            Action::Mean(rows) => {
                values
                    .copy_from_slice(&rows[position.min(1)][start_in_table(rows.width())..][..len]);
            }
            Action::Add(vector) => add(values, &vector[start_in_vector(vector.len())..]),
            Action::AddEach(table) => {
                add(values, &table[position][start_in_table(table.width())..])
            }
            Action::Scale(factor) => values.iter_mut().for_each(|value| *value *= factor),
            Action::ProjectOut(direction) => project_out(values, direction),
            Action::Knockout(keys) => fill_keys(values, keys, f32::NEG_INFINITY),
            Action::Swap(_) => {}
            Action::Custom(change) => change(position, values),
            Action::PastClosure => unreachable!("a run with a past closure is refused"),
        }
    }
}

fn paired_with(pairs: &[[usize; 2]], position: usize) -> Option<usize> {
    pairs.binary_search_by_key(&position, |pair| pair[0]).ok().map(|index| pairs[index][1])
}

/// Sets the values of those keys that a query is late enough to have.
fn fill_keys(values: &mut [f32], keys: &[usize], filling: f32) {
    for &key in keys {
        if let Some(value) = values.get_mut(key) {
            *value = filling;
        }
    }
}

fn add(values: &mut [f32], steps: &[f32]) {
    for (value, step) in values.iter_mut().zip(steps) {
        *value += step;
    }
}

fn project_out(values: &mut [f32], direction: &[f32]) {
    let dot_with_direction = |vector: &[f32]| -> f64 {
        vector.iter().zip(direction).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
    };
    let along = dot_with_direction(values) / dot_with_direction(direction).max(f64::MIN_POSITIVE);
    for (value, &step) in values.iter_mut().zip(direction) {
        *value = (f64::from(*value) - along * f64::from(step)) as f32;
    }
}

impl fmt::Debug for Action<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Zero => "Zero",
            Self::Replace(_) => "Replace",
            Self::Patch(_) | Self::PatchPairs(..) => "Patch",
            Self::Mean(_) => "Mean",
            Self::Add(_) => "Add",
            Self::AddEach(_) => "AddEach",
            Self::Scale(_) => "Scale",
            Self::ProjectOut(_) => "ProjectOut",
            Self::Knockout(_) => "Knockout",
            Self::Swap(_) => "Swap",
            Self::Custom(_) | Self::PastClosure => "Custom",
        })
    }
}
