//! The keys and values of a sequence, which a run goes on from and adds to.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Model, Reservation, kernels::KeyValues};

#[derive(Debug)]
pub(in crate::engine) struct Past {
    /// The positions that every layer had when the last step ended.
    pub len: usize,
    /// A run is only lent its past, so each layer has a lock. Nothing ever waits for one.
    layers: Vec<Mutex<KeyValues>>,
    /// For each page of positions, its memory in all the layers. It is shared as the pages are.
    memory: Vec<Arc<Reservation>>,
}

impl Past {
    pub fn new(model: &Model) -> Self {
        let layers = (0..model.dims().layers).map(|_| Mutex::default()).collect();
        Self { len: 0, layers, memory: Vec::new() }
    }

    /// The memory of so many positions.
    pub fn bytes_for(model: &Model, positions: usize) -> usize {
        let dims = model.dims();
        KeyValues::bytes_for(positions, dims.kv_heads, dims.d_head).saturating_mul(dims.layers)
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
        Self::bytes_for(model, self.pages_to_write(len).len() * KeyValues::PAGE)
    }

    /// Counts that memory against the budget.
    pub fn make_room(&mut self, model: &Model, len: usize) {
        for page in self.pages_to_write(len) {
            self.memory.truncate(page);
            self.memory.push(Arc::new(model.make_room(Self::bytes_for(model, KeyValues::PAGE))));
        }
    }

    /// Forgets every position from `len` on, also any that a failed step left in some layers.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        (0..self.layers.len()).for_each(|layer| self.layer(layer).truncate(self.len));
        self.memory.truncate(self.len.div_ceil(KeyValues::PAGE));
    }
}

impl Clone for Past {
    fn clone(&self) -> Self {
        let layers = (0..self.layers.len()).map(|layer| Mutex::new(self.layer(layer).clone()));
        Self { len: self.len, layers: layers.collect(), memory: self.memory.clone() }
    }
}
