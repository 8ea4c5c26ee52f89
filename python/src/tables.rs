//! Between a table for each prompt and one flat array for the batch.

use numpy::PyArray1;
use pyo3::prelude::*;
use residuum::Activations;

pub type Flat<'py> = Bound<'py, PyArray1<f32>>;

/// The tables' values, one after another. A lone table is not copied.
pub fn join(mut tables: Vec<Activations>) -> Vec<f32> {
    if tables.len() == 1 {
        return tables.swap_remove(0).into_vec();
    }
    tables.iter().map(Activations::as_slice).collect::<Vec<_>>().concat()
}

/// Takes each prompt's table of each site, and joins those of each site.
pub fn join_by_site(prompts: Vec<Vec<Activations>>) -> Vec<Vec<f32>> {
    use rayon::prelude::*;

    let mut sites = vec![Vec::new(); prompts.first().map_or(0, Vec::len)];
    for tables in prompts {
        sites.iter_mut().zip(tables).for_each(|(site, table)| site.push(table));
    }
    sites.into_par_iter().map(join).collect()
}

pub fn arrays(py: Python<'_>, sites: Vec<Vec<f32>>) -> Vec<Flat<'_>> {
    sites.into_iter().map(|values| PyArray1::from_vec(py, values)).collect()
}

/// A site's table for a prompt that is padded or cut back to `len` tokens. What is new is zero.
pub fn resized(
    table: Activations,
    site: residuum::Site,
    dims: &residuum::Dims,
    len: usize,
) -> residuum::Result<Activations> {
    if table.positions() == len {
        return Ok(table);
    }
    // In scores and patterns, each head's part of a row has a value for each position.
    let parts = site.heads(dims).filter(|_| site.kind().has_keys()).unwrap_or(1);
    let width = site.width(dims, len);
    let mut values = vec![0.0; len * width];
    let (old, new) = (table.width() / parts, width / parts);
    for (from, to) in table.as_slice().chunks(old).zip(values.chunks_mut(new)) {
        to[..old.min(new)].copy_from_slice(&from[..old.min(new)]);
    }
    Activations::new(values, width)
}
