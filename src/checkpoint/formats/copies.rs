//! A bound on the memory that unpacking one file may take.

use std::path::Path;

use crate::{Error, Result, limits, model::Bytes};

/// The memory that may go to the tensors of one file that cannot stay in its map. Without a bound,
/// a few bytes could stand for terabytes, through compression or a stride of zero.
pub(super) struct CopyBudget {
    used: usize,
    limit: usize,
}

impl CopyBudget {
    /// Weights compress to no less than about a third, and may be copied twice: to inflate them and
    /// to reorder them. The fixed part is for masks, which compress to almost nothing.
    pub fn for_file(file: &Bytes) -> Self {
        Self { used: 0, limit: file.range.len().saturating_mul(8).saturating_add(64 << 20) }
    }

    pub fn spend(&mut self, path: &Path, size: usize) -> Result<()> {
        self.used = self.used.saturating_add(size);
        let shown = path.display();
        let what = format_args!("the memory for unpacking {shown}, in bytes,");
        limits::check(what, self.used, self.limit)
    }

    /// A buffer of `size` zeros.
    pub fn allocate(&mut self, path: &Path, size: usize) -> Result<Vec<u8>> {
        self.spend(path, size)?;
        let mut buffer = Vec::new();
        buffer.try_reserve_exact(size).map_err(|error| Error::io(path)(error.into()))?;
        buffer.resize(size, 0);
        Ok(buffer)
    }
}
