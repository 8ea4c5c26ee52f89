//! A recorded forward pass. `pass/record.rs` makes one, and recomputes what it did not keep.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use super::{activations::Activations, intervention::Intervention};
use crate::{Model, Purpose, Reservation, Site, SiteKind, kernels::KeyValues, model::Kinds};

/// The activations of one pass over a prompt: to read, to resume from, or to take gradients of.
///
/// By default it keeps each layer's stream, queries, keys, values and outputs, and each head's `z`
/// rather than the head's `d_model`-wide output. [`Keep`](crate::Keep) chooses otherwise. Any other
/// site is recomputed when it is first asked for.
///
/// A trace of a changed run remembers its interventions, and they hold in whatever resumes from it.
///
/// ```
/// use residuum::{Model, SiteKind};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let trace = model.trace(&[5, 17, 42])?;
/// let pattern = trace.activations(SiteKind::Pattern.at(1))?;
/// assert_eq!(pattern[0][..3], [1.0, 0.0, 0.0]); // The first token sees only itself.
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
pub struct Trace {
    model: Model,
    tokens: Vec<u32>,
    /// How many of the tokens are the prompt, from whose end negative positions count.
    pub(in crate::engine) prompt_len: usize,
    pub(in crate::engine) interventions: Arc<[Intervention<'static>]>,
    /// Whether it has every site that a clean row may be read from.
    pub(in crate::engine) is_resumable: bool,
    /// Whether it has the input and the output of every projection, which runs in int8 need.
    pub(in crate::engine) has_projections: bool,
    /// By layer, then kind, under canonical names. One more layer holds the final stream.
    tables: Vec<OnceLock<Table>>,
    /// By layer.
    packed: Vec<OnceLock<(KeyValues, Arc<Reservation>)>>,
}

/// A site's values, which count against the model's budget for as long as a trace has them.
#[derive(Clone)]
struct Table {
    values: Activations,
    _memory: Arc<Reservation>,
}

impl Table {
    fn new(model: &Model, values: Activations) -> Self {
        Self { _memory: Arc::new(model.count_memory(size_of_val(values.as_slice()))), values }
    }
}

impl Trace {
    /// A trace with no site yet.
    pub(in crate::engine) fn new(model: &Model, tokens: &[u32]) -> Self {
        Self {
            model: model.for_trace(),
            tokens: tokens.to_vec(),
            prompt_len: tokens.len(),
            interventions: Arc::new([]),
            is_resumable: false,
            has_projections: false,
            tables: vec![OnceLock::new(); (model.dims().layers + 1) * SiteKind::COUNT],
            packed: vec![OnceLock::new(); model.dims().layers],
        }
    }

    /// The prompt.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The model that was run.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The memory that its activations take now.
    pub fn bytes(&self) -> usize {
        let tables = self.tables.iter().filter_map(OnceLock::get);
        tables.map(|table| size_of_val(table.values.as_slice())).sum()
    }

    fn index(&self, site: Site) -> usize {
        let site = site.canonical(self.model.dims());
        site.layer * SiteKind::COUNT + site.kind as usize
    }

    /// A site's table, if it has been computed.
    pub(in crate::engine) fn stored(&self, site: Site) -> Option<&Activations> {
        self.tables[self.index(site)].get().map(|table| &table.values)
    }

    /// The kinds of site whose tables have been computed in a layer.
    pub(in crate::engine) fn stored_kinds(&self, layer: usize) -> Kinds {
        let tables = &self.tables[layer * SiteKind::COUNT..];
        SiteKind::all().filter(|&kind| tables[kind as usize].get().is_some()).collect()
    }

    /// Keeps a site's table. If another thread was first, its table has the same bits, and stays.
    pub(in crate::engine) fn store(&self, site: Site, table: Activations) -> &Activations {
        &self.tables[self.index(site)].get_or_init(|| Table::new(&self.model, table)).values
    }

    /// A layer's keys and values as attention reads them. They are packed for the first run that asks,
    /// if the budget has room beside a pass, and then serve every later one.
    pub(in crate::engine) fn packed(
        &self,
        [keys, values]: [Site; 2],
        bytes_of_pass: usize,
    ) -> Option<&KeyValues> {
        let (model, place) = (&self.model, &self.packed[keys.layer]);
        if place.get().is_none() {
            let (dims, len) = (&model.dims().of_layer(keys.layer), self.tokens.len());
            let bytes = KeyValues::bytes_for(len, dims.kv_heads, dims.d_head);
            if bytes * dims.layers > model.room_for(Purpose::Cache, bytes_of_pass) {
                return None;
            }
            // No lock is held meanwhile: a thread that waits in the pool may be handed this very call.
            let tables = [self.stored(keys)?, self.stored(values)?];
            let layer = model.blocks()[keys.layer].attention.for_kernel(dims);
            let mut packed = KeyValues::default();
            model
                .kernels
                .remember(&layer, &mut packed, len, &|at| tables.map(|table| table.row(at)));
            place.get_or_init(|| (packed, Arc::new(model.count_memory(bytes))));
        }
        place.get().map(|(packed, _)| packed)
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Trace").field("tokens", &self.tokens).finish_non_exhaustive()
    }
}
