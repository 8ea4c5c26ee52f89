//! A batch of objectives on its way back, and the steps that work a row at a time.

use std::{borrow::Cow, f32::consts::FRAC_1_SQRT_2, ops::Range};

use super::{
    hook::BatchGradient,
    objective::{Objective, Rule},
};
use crate::{
    Error, Model, Result, Site, SiteKind,
    engine::run::{Activations, Trace},
    kernels::{Activation, Kernels, Matrix, Norm},
    model::{Linear, PerLayerEmbedding, Qkv},
};

/// A site's gradient, with a row for each position of each objective. `None` is all zeros, which
/// lets the pass skip whatever no seed has reached.
pub(super) type Gradient = Option<Matrix>;

pub(super) type Hook<'a> = dyn Fn(&mut BatchGradient) -> Result<()> + Sync + 'a;

pub(super) struct Backward<'a> {
    pub model: &'a Model,
    pub kernels: &'a Kernels,
    pub objectives: &'a [Objective<'a>],
    pub rule: Rule,
    /// The sites whose gradients are reported.
    wanted: &'a [Site],
    /// For each objective, its rows.
    pub spans: Vec<Range<usize>>,
    /// For each row, its objective and its position.
    pub rows: Vec<(usize, usize)>,
    /// By objective, then wanted site; `None` where no gradient has arrived.
    pub tables: Vec<Vec<Option<Activations>>>,
    /// The sites that are recomputed a layer at a time, if the traces have no room for them.
    pub recomputed: Option<&'a [Site]>,
    /// By objective, a copy of its trace that has those of the current layer.
    layer_traces: Vec<Trace>,
    /// If there is one, it is shown the wanted sites' gradients, and they are not reported.
    pub hook: Option<&'a Hook<'a>>,
    /// The gradients that the hook has sent to sites which are still to come.
    added: Vec<(Site, Matrix)>,
    /// The hook's error, which ends the pass after the current layer.
    failure: Option<Error>,
}

/// What one site held on the way forward.
pub(super) struct Recorded<'a> {
    /// By objective.
    pub tables: Vec<&'a Activations>,
    rows: &'a [(usize, usize)],
}

impl Recorded<'_> {
    pub fn row(&self, row: usize) -> &[f32] {
        let (objective, position) = self.rows[row];
        &self.tables[objective][position]
    }
}

impl<'a> Backward<'a> {
    pub fn new(
        model: &'a Model,
        kernels: &'a Kernels,
        objectives: &'a [Objective<'a>],
        wanted: &'a [Site],
        rule: Rule,
    ) -> Self {
        let mut rows = Vec::new();
        let mut spans = Vec::new();
        for (index, objective) in objectives.iter().enumerate() {
            spans.push(rows.len()..rows.len() + objective.positions.len());
            rows.extend(objective.positions.clone().map(|position| (index, position)));
        }
        let tables = vec![vec![None; wanted.len()]; objectives.len()];
        Self {
            model,
            kernels,
            objectives,
            rule,
            wanted,
            spans,
            rows,
            tables,
            recomputed: None,
            layer_traces: Vec::new(),
            hook: None,
            added: Vec::new(),
            failure: None,
        }
    }

    /// Recomputes what the traces lack of a layer, and forgets that of the layer before.
    pub fn begin_layer(&mut self, layer: usize) -> Result<()> {
        let Some(sites) = self.recomputed else { return Ok(()) };
        self.layer_traces.clear();
        let sites = read_in_layer(self.model, sites, layer);
        let groups = self.objectives.chunk_by(|a, b| std::ptr::eq(a.trace, b.trace));
        let copies: Vec<Trace> = groups.clone().map(|group| group[0].trace.clone()).collect();
        self.model.complete(&Vec::from_iter(&copies), &sites)?;
        self.layer_traces
            .extend(groups.zip(copies).flat_map(|(group, copy)| vec![copy; group.len()]));
        Ok(())
    }

    pub fn recorded(&self, site: Site) -> Result<Recorded<'_>> {
        let site = if site.layer < self.model.dims().layers {
            site
        } else {
            self.model.stream(site.layer)
        };
        let tables = self.objectives.iter().enumerate().map(|(index, objective)| {
            self.layer_traces.get(index).unwrap_or(objective.trace).activations(site)
        });
        Ok(Recorded { tables: tables.collect::<Result<_>>()?, rows: &self.rows })
    }

    /// What happens at every site: its seeds join the gradient, which is reported if it is wanted.
    /// The result is what passes on to the site's inputs.
    pub fn visit(&mut self, site: Site, mut gradient: Gradient) -> Gradient {
        self.add_seeds(site, &mut gradient);
        let dims = self.model.dims();
        for (_, added) in self.added.extract_if(.., |(any, _)| any.is_same_as(site, dims)) {
            gradient = sum(gradient, Some(added));
        }
        let mut gradient = gradient?;
        let is_held = self.rule.holds_site(site, dims);
        if self.hook.is_none() {
            self.report(site, |_, rows| Activations::of(&gradient, rows));
            if is_held {
                return None;
            }
        }
        self.undo_interventions(site, &mut gradient);
        self.show_hook(site, &gradient);
        (!is_held).then_some(gradient)
    }

    /// [`visit`](Self::visit) for a term of the stream, which starts with the stream's gradient. That
    /// is copied only if something changes it here.
    pub fn visit_term<'s>(&mut self, site: Site, stream: &'s Gradient) -> Cow<'s, Gradient> {
        if self.is_changed_at(site) {
            return Cow::Owned(self.visit(site, stream.clone()));
        }
        match stream {
            Some(gradient) if self.hook.is_some() => self.show_hook(site, gradient),
            Some(gradient) => self.report(site, |_, rows| Activations::of(gradient, rows)),
            None => {}
        }
        let is_held = self.rule.holds_site(site, self.model.dims());
        if is_held { Cow::Owned(None) } else { Cow::Borrowed(stream) }
    }

    fn show_hook(&mut self, site: Site, matrix: &Matrix) {
        let Self { model, kernels, objectives, .. } = *self;
        let asked_as = self.wanted.iter().find(|wanted| wanted.is_same_as(site, model.dims()));
        let (Some(hook), Some(&site), None) = (self.hook, asked_as, &self.failure) else { return };
        let spans = &self.spans;
        let added = &mut self.added;
        let mut batch = BatchGradient { model, kernels, objectives, spans, site, matrix, added };
        self.failure = hook(&mut batch).err();
    }

    /// Fails if the hook has, or the work has been cancelled.
    pub fn check(&mut self) -> Result<()> {
        self.failure.take().map_or_else(|| self.model.check_cancelled(), Err)
    }

    fn add_seeds(&self, site: Site, gradient: &mut Gradient) {
        let dims = self.model.dims();
        for (objective, span) in self.objectives.iter().zip(&self.spans) {
            for seed in objective.seeds.iter().filter(|seed| seed.site.is_same_as(site, dims)) {
                let zeros = || Matrix::zeros(self.rows.len(), seed.vector.len());
                let row = span.start + seed.position - objective.positions.start;
                let row = gradient.get_or_insert_with(zeros).row_mut(row);
                row.iter_mut().zip(&seed.vector).for_each(|(sum, seed)| *sum += seed);
            }
        }
    }

    pub fn is_wanted(&self, site: Site) -> bool {
        self.wanted.iter().any(|wanted| wanted.is_same_as(site, self.model.dims()))
    }

    /// Whether a visit to a site would do anything.
    pub fn is_watched(&self, site: Site) -> bool {
        self.is_wanted(site) || self.rule.holds(site.kind) || self.is_changed_at(site)
    }

    /// Whether a seed, an intervention or the hook changes the gradient at a site.
    fn is_changed_at(&self, site: Site) -> bool {
        let is_here = |other: Site| other.is_same_as(site, self.model.dims());
        let is_touched = |objective: &Objective| {
            objective.seeds.iter().any(|seed| is_here(seed.site))
                || objective.interventions().any(|intervention| is_here(intervention.site))
        };
        self.added.iter().any(|(added, _)| is_here(*added))
            || self.objectives.iter().any(is_touched)
    }

    /// If a site is wanted, reports `table(objective, its rows)` for each objective.
    pub fn report(&mut self, site: Site, table: impl Fn(usize, Range<usize>) -> Activations) {
        for (index, wanted) in self.wanted.iter().enumerate() {
            if wanted.is_same_as(site, self.model.dims()) {
                for (objective, span) in self.spans.iter().enumerate() {
                    self.tables[objective][index] = Some(table(objective, span.clone()));
                }
            }
        }
    }

    /// Takes the gradient back through a site's interventions, the last one first.
    fn undo_interventions(&self, site: Site, gradient: &mut Matrix) {
        let dims = self.model.dims();
        for (objective, span) in self.objectives.iter().zip(&self.spans) {
            let Range { start, end } = objective.positions;
            let at_site = objective.interventions().filter(|any| any.site.is_same_as(site, dims));
            for intervention in at_site.rev() {
                let positions = intervention.positions.iter(objective.trace.prompt_len, end);
                for position in positions.filter(|&position| position >= start) {
                    intervention
                        .apply_backward(dims, gradient.row_mut(span.start + position - start));
                }
            }
        }
    }

    /// From a projection's output to its input.
    pub fn through_linear(&self, linear: &Linear, gradient: &Gradient) -> Gradient {
        let gradient = gradient.as_ref()?;
        let weights = linear.weights().transposed();
        // In a seed's own layer only its position has a gradient, and in later layers none has.
        let is_reached = |&row: &usize| gradient.row(row).iter().any(|&x| x != 0.0);
        let reached: Vec<usize> = (0..gradient.rows()).filter(is_reached).collect();
        if 4 * reached.len() > 3 * gradient.rows() {
            return Some(self.kernels.times(gradient, weights));
        }
        let row = |nth: usize| gradient.row(reached[nth]);
        let product = self.kernels.affine(reached.len(), row, weights, None);
        Some(Matrix::from_fn(gradient.rows(), product.columns(), |row, out| {
            if let Ok(nth) = reached.binary_search(&row) {
                out.copy_from_slice(product.row(nth));
            }
        }))
    }

    /// From a norm's output to its input, which is the site `input`.
    pub fn through_norm(
        &self,
        norm: Option<&Norm>,
        input: Site,
        mut gradient: Gradient,
    ) -> Result<Gradient> {
        let (Some(norm), Some(rows)) = (norm, &mut gradient) else { return Ok(gradient) };
        let input = self.recorded(input)?;
        rows.for_each_row(|row, gradient| {
            let width = norm.gain.len();
            for (input, gradient) in input.row(row).chunks(width).zip(gradient.chunks_mut(width)) {
                self.through_one_norm(norm, input, gradient);
            }
        });
        Ok(gradient)
    }

    /// Back through the forward pass's `gate`: to `pre`, and to `other` as it is after the norm.
    pub fn through_gate(
        &self,
        activation: Activation,
        pre: Site,
        other: Option<Site>,
        norm: Option<&Norm>,
        gradient: Gradient,
    ) -> Result<[Gradient; 2]> {
        let Some(mut gradient) = gradient else { return Ok([None, None]) };
        let pre = self.recorded(pre)?;
        let mut of_other = None;
        if let Some(other) = other {
            let multiply =
                |row: &mut [f32], by: &[f32]| row.iter_mut().zip(by).for_each(|(x, by)| *x *= by);
            of_other = Some(Matrix::from_fn(gradient.rows(), gradient.columns(), |row, out| {
                out.copy_from_slice(pre.row(row));
                self.kernels.activate(activation, out);
                multiply(out, gradient.row(row));
            }));
            let other = self.recorded(other)?;
            gradient.for_each_row(|row, gradient| {
                multiply(gradient, &self.kernels.parts_under(norm, other.row(row)));
            });
        }
        gradient.for_each_row(|row, gradient| {
            self.kernels.activate_back(activation, pre.row(row), gradient)
        });
        Ok([Some(gradient), of_other])
    }

    /// From a layer's own embedding of the tokens to their usual one.
    pub fn through_embedding_for_layer(
        &self,
        weights: &PerLayerEmbedding,
        mut gradient: Gradient,
    ) -> Result<Gradient> {
        let Some(rows) = &mut gradient else { return Ok(None) };
        let (usual, linear) = (self.recorded(SiteKind::Embed.at(0))?, &weights.from_embedding);
        let projected =
            self.kernels.affine(rows.rows(), |row| usual.row(row), linear.weights(), None);
        rows.for_each_row(|row, gradient| {
            gradient.iter_mut().for_each(|x| *x *= FRAC_1_SQRT_2);
            self.through_one_norm(&weights.norm_of_embedding, projected.row(row), gradient);
        });
        Ok(self.through_linear(linear, &gradient))
    }

    /// Back through the forward pass's `normalize_input`, which has the site `unit` inside it.
    pub fn through_input_norm(
        &mut self,
        norm: Option<&Norm>,
        [input, unit]: [Site; 2],
        mut gradient: Gradient,
    ) -> Result<Gradient> {
        let Some(norm) = norm else { return Ok(gradient) };
        if let Some(rows) = &mut gradient {
            rows.for_each_row(|_, row| {
                row.iter_mut().zip(&norm.gain).for_each(|(x, gain)| *x *= gain)
            });
        }
        let gradient = self.visit(unit, gradient);
        self.through_norm(Some(&norm.without_gain()), input, gradient)
    }

    /// Back through the forward pass's `normalize_if_any`, from `site` to `input`. The result has
    /// visited each of the two that the model has.
    pub fn through_norm_if_any(
        &mut self,
        norm: Option<&Norm>,
        [input, site]: [Site; 2],
        gradient: Gradient,
    ) -> Result<Gradient> {
        if norm.is_none() {
            let only = if self.model.has_site(site) { site } else { input };
            return Ok(self.visit(only, gradient));
        }
        let gradient = self.visit(site, gradient);
        let gradient = self.through_norm(norm, input, gradient)?;
        Ok(self.visit(input, gradient))
    }

    /// [`through_norm_if_any`](Self::through_norm_if_any) for what attention or an MLP adds to the stream.
    pub fn out_of_stream<'s>(
        &mut self,
        norm_after: Option<&Norm>,
        [raw, output]: [Site; 2],
        stream: &'s Gradient,
    ) -> Result<Cow<'s, Gradient>> {
        if norm_after.is_none() {
            return Ok(self.visit_term(output, stream));
        }
        self.through_norm_if_any(norm_after, [raw, output], stream.clone()).map(Cow::Owned)
    }

    pub fn through_one_norm(&self, norm: &Norm, input: &[f32], gradient: &mut [f32]) {
        if !self.rule.holds_norm_scales {
            return self.kernels.normalize_back(norm, input, gradient);
        }
        // With its scale held, a norm is linear: it centres, scales and applies its gain.
        let scale = self.kernels.norm_scale(norm, input);
        let mean = if norm.centred { self.kernels.sum_products(gradient, &norm.gain) } else { 0.0 };
        let mean = mean / input.len() as f32;
        for (gradient, gain) in gradient.iter_mut().zip(&norm.gain) {
            *gradient = (*gradient * gain - mean) * scale;
        }
    }
}

/// Adds one gradient to another.
pub(super) fn sum(a: Gradient, b: Gradient) -> Gradient {
    match (a, b) {
        (Some(mut a), Some(b)) => {
            a.add(&b);
            Some(a)
        }
        (a, b) => a.or(b),
    }
}

/// Those of some sites that lie in a layer, and the keys and values that it borrows from an earlier one.
pub(super) fn read_in_layer(model: &Model, sites: &[Site], layer: usize) -> Vec<Site> {
    let borrowed = Qkv::ALL.map(|input| model.attended(layer, input));
    let borrowed = borrowed.into_iter().filter(|site| site.layer != layer);
    sites.iter().copied().filter(|site| site.layer == layer).chain(borrowed).collect()
}
