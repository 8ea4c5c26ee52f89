//! The keys and values of a sequence, which a run goes on from and adds to.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{
    Model, Reservation, SiteKind,
    kernels::{DeltaState, KeyValues},
    model::Attention,
};

#[derive(Debug)]
pub(in crate::engine) struct Past {
    /// The positions that every layer had when the last step ended.
    pub len: usize,
    /// A run is only lent its past, so each layer has a lock. Nothing ever waits for one.
    layers: Vec<Mutex<KeyValues>>,
    /// For each page of positions, its memory in all the layers. It is shared as the pages are.
    memory: Vec<Arc<Reservation>>,
    /// By layer. Only a DeltaNet's is used.
    recurrences: Vec<Mutex<Recurrence>>,
    /// That of the recurrences' states, which a fork shares until its next step.
    memory_of_states: Option<Arc<Reservation>>,
}

/// What a DeltaNet layer remembers. Its state cannot be wound back, so the rows are kept too, from
/// which the state is computed again after a cut.
#[derive(Clone, Debug, Default)]
pub(in crate::engine) struct Recurrence {
    /// For each position, the recurrence's inputs side by side.
    pub rows: Vec<Arc<[f32]>>,
    /// By head, after so many positions as were `reached`.
    pub states: Vec<Arc<DeltaState>>,
    pub reached: usize,
}

impl Past {
    pub fn new(model: &Model) -> Self {
        let layers = (0..model.dims().layers).map(|_| Mutex::default()).collect();
        let recurrences = (0..model.dims().layers).map(|_| Mutex::default()).collect();
        Self { len: 0, layers, memory: Vec::new(), recurrences, memory_of_states: None }
    }

    /// The memory of so many positions.
    pub fn bytes_for(model: &Model, positions: usize) -> usize {
        let of_states = if positions > 0 { Self::bytes_of_states(model) } else { 0 };
        Self::bytes_of_pages(model, positions.div_ceil(KeyValues::PAGE)).saturating_add(of_states)
    }

    fn bytes_of_pages(model: &Model, pages: usize) -> usize {
        /// A row's counts of references, the reference to it, and the allocator's own.
        const BESIDE_A_ROW: usize = 48;
        let of_layer = |layer: usize| {
            let dims = model.dims().of_layer(layer);
            if !model.blocks()[layer].attention.is_recurrent() {
                return KeyValues::bytes_for(KeyValues::PAGE, dims.kv_heads, dims.d_head);
            }
            let widths = Attention::RECURRENT_INPUTS.map(|kind| kind.width(&dims, 0));
            KeyValues::PAGE * (widths.iter().sum::<usize>() * size_of::<f32>() + BESIDE_A_ROW)
        };
        let of_page: usize = model.sites_of(SiteKind::K).map(|site| of_layer(site.layer)).sum();
        of_page.saturating_mul(pages)
    }

    fn bytes_of_states(model: &Model) -> usize {
        let deltas = model.blocks().iter().filter_map(|block| block.attention.delta.as_ref());
        deltas.map(|delta| delta.rule.state_bytes()).sum()
    }

    fn has_own_states(&self) -> bool {
        self.memory_of_states.as_ref().is_some_and(|own| Arc::strong_count(own) == 1)
    }

    pub fn recurrence(&self, layer: usize) -> MutexGuard<'_, Recurrence> {
        self.recurrences[layer].lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn layer(&self, layer: usize) -> MutexGuard<'_, KeyValues> {
        self.layers[layer].lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The pages that going on to `len` positions adds, or copies because a fork shares them.
    fn pages_to_write(&self, len: usize) -> Vec<usize> {
        let end = if len > self.len { len.div_ceil(KeyValues::PAGE) } else { 0 };
        let is_new =
            |&page: &usize| self.memory.get(page).is_none_or(|own| Arc::strong_count(own) > 1);
        (self.len / KeyValues::PAGE..end).filter(is_new).collect()
    }

    /// The memory that going on to `len` positions takes.
    pub fn bytes_to_reach(&self, model: &Model, len: usize) -> usize {
        let of_states = if self.has_own_states() { 0 } else { Self::bytes_of_states(model) };
        Self::bytes_of_pages(model, self.pages_to_write(len).len()).saturating_add(of_states)
    }

    /// Counts that memory against the budget.
    pub fn make_room(&mut self, model: &Model, len: usize) {
        for page in self.pages_to_write(len) {
            self.memory.truncate(page);
            self.memory.push(Arc::new(model.make_room(Self::bytes_of_pages(model, 1))));
        }
        if !self.has_own_states() {
            self.memory_of_states = Some(Arc::new(model.make_room(Self::bytes_of_states(model))));
        }
    }

    /// Forgets every position from `len` on, also any that a failed step left in some layers.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        for layer in 0..self.layers.len() {
            self.layer(layer).truncate(self.len);
            let recurrence = &mut *self.recurrence(layer);
            recurrence.rows.truncate(self.len);
            if recurrence.reached > self.len {
                (recurrence.states, recurrence.reached) = Default::default();
            }
        }
        self.memory.truncate(self.len.div_ceil(KeyValues::PAGE));
    }
}

impl Clone for Past {
    fn clone(&self) -> Self {
        let layers = (0..self.layers.len()).map(|layer| Mutex::new(self.layer(layer).clone()));
        let recurrences = (0..self.layers.len()).map(|it| Mutex::new(self.recurrence(it).clone()));
        Self {
            len: self.len,
            layers: layers.collect(),
            memory: self.memory.clone(),
            recurrences: recurrences.collect(),
            memory_of_states: self.memory_of_states.clone(),
        }
    }
}
