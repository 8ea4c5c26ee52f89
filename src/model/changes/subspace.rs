//! A subspace of a site, to which a change can be confined.

use std::sync::Arc;

use crate::{Result, error::ensure, limits};

/// The span of some vectors. A change [within](crate::Target::within) it leaves the values' part in
/// every other direction as it was.
///
/// ```
/// let plane = residuum::targets::Subspace::of([[1.0, 0.0, 0.0], [1.0, 2.0, 0.0], [0.0, 1.0, 0.0]])?;
/// assert_eq!((plane.rank(), plane.width()), (2, 3));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Subspace {
    /// Orthonormal, and never empty.
    basis: Arc<[Vec<f64>]>,
}

/// A vector adds no direction if only this share of its length lies outside the earlier ones' span.
/// That much is what rounding to `f32` leaves of one that lies inside.
const DEPENDENT: f64 = 1e-6;

impl Subspace {
    /// The vectors need be neither orthogonal nor independent.
    ///
    /// # Errors
    /// If they differ in width, one is not finite, or none has any length.
    pub fn of(vectors: impl IntoIterator<Item = impl AsRef<[f32]>>) -> Result<Self> {
        let (mut basis, mut width) = (Vec::<Vec<f64>>::new(), None);
        for (count, vector) in (1..).zip(vectors) {
            limits::check("the number of a subspace's vectors", count, limits::WIDTH)?;
            let mut rest = Vec::from_iter(vector.as_ref().iter().map(|&x| f64::from(x)));
            ensure!(
                *width.get_or_insert(rest.len()) == rest.len(),
                "a subspace's vectors differ in width"
            );
            let length = dot(&rest, &rest).sqrt();
            ensure!(length.is_finite(), "a subspace's vectors must be finite");
            // A second round removes what the first one's rounding left along the basis.
            for unit in basis.iter().chain(&basis) {
                let along = dot(&rest, unit);
                rest.iter_mut().zip(unit).for_each(|(x, unit)| *x -= along * unit);
            }
            let left = dot(&rest, &rest).sqrt();
            if left > DEPENDENT * length {
                basis.push(rest.iter().map(|x| x / left).collect());
            }
        }
        ensure!(!basis.is_empty(), "a subspace needs a vector whose length is not 0");
        Ok(Self { basis: basis.into() })
    }

    /// Its number of dimensions.
    pub fn rank(&self) -> usize {
        self.basis.len()
    }

    /// The number of values in each of its vectors.
    pub fn width(&self) -> usize {
        self.basis[0].len()
    }

    /// Gives `values` the part of `new` that lies in this subspace, in place of their own.
    pub(crate) fn take_from(&self, new: &[f32], values: &mut [f32]) {
        let pairs = new.iter().zip(&*values);
        let change = Vec::from_iter(pairs.map(|(&new, &old)| f64::from(new) - f64::from(old)));
        let mut sums = Vec::from_iter(values.iter().map(|&x| f64::from(x)));
        for unit in self.basis.iter() {
            let along = dot(&change, unit);
            sums.iter_mut().zip(unit).for_each(|(sum, unit)| *sum += along * unit);
        }
        values.iter_mut().zip(sums).for_each(|(value, sum)| *value = sum as f32);
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
