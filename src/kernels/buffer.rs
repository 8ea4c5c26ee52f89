//! Zeroed memory for a matrix, in huge pages where it is large and the system has them.
//!
//! The rows of a tile lie on as many small pages, and a batch has more of those than the address
//! cache holds. Huge pages also take 512 times fewer faults.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

#[derive(Debug)]
pub(super) enum Buffer {
    Heap(Vec<f32>),
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Huge(MmapMut),
}

impl Default for Buffer {
    fn default() -> Self {
        Self::Heap(Vec::new())
    }
}

impl Buffer {
    /// At least `len` zeros, whose pages cost nothing until they are written.
    pub fn new(len: usize) -> Self {
        #[cfg(target_os = "linux")]
        if let bytes @ 0x10_0000.. = len * size_of::<f32>()
            && let Ok(map) = MmapMut::map_anon(bytes.next_multiple_of(0x20_0000))
            && map.advise(memmap2::Advice::HugePage).is_ok()
        {
            return Self::Huge(map);
        }
        Self::Heap(vec![0.0; len])
    }
}

impl Deref for Buffer {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        match self {
            Self::Heap(values) => values,
            Self::Huge(map) => bytemuck::cast_slice(map),
        }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        match self {
            Self::Heap(values) => values,
            Self::Huge(map) => bytemuck::cast_slice_mut(map),
        }
    }
}
