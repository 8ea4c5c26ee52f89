//! Scratch matrices that tasks borrow and give back, so that a warm kernel allocates no matrix.

use std::{
    ops::{Deref, DerefMut},
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
};

use super::{Kernels, Matrix};

/// A stack of free matrices for each thread, which finds its own still in its cache.
#[derive(Debug, Default)]
pub(super) struct Pool(OnceLock<Box<[Mutex<Vec<Matrix>>]>>);

impl Pool {
    fn mine(&self) -> MutexGuard<'_, Vec<Matrix>> {
        let stacks = self
            .0
            .get_or_init(|| (0..rayon::current_num_threads()).map(|_| Mutex::default()).collect());
        let thread = rayon::current_thread_index().unwrap_or(0);
        stacks[thread % stacks.len()].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A borrowed matrix, of any shape and contents.
pub(super) struct Lease<'a>(&'a Pool, Matrix);

impl Kernels {
    pub(super) fn scratch(&self) -> Lease<'_> {
        Lease(&self.pool, self.pool.mine().pop().unwrap_or_default())
    }
}

impl Deref for Lease<'_> {
    type Target = Matrix;

    fn deref(&self) -> &Matrix {
        &self.1
    }
}

impl DerefMut for Lease<'_> {
    fn deref_mut(&mut self) -> &mut Matrix {
        &mut self.1
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.0.mine().push(std::mem::take(&mut self.1));
    }
}
