//! Decompositions, by `faer` in `f64`.

use faer::{Mat, MatRef, Side, linalg::solvers::Solve};

use crate::{Error, Result, kernels::Matrix};

fn wide(matrix: &Matrix) -> Result<Mat<f64>> {
    if !matrix.iter().flatten().all(|x| x.is_finite()) {
        return Err(Error::NotFinite("a matrix to be decomposed".into()));
    }
    Ok(Mat::from_fn(matrix.rows(), matrix.columns(), |row, column| matrix.row(row)[column].into()))
}

fn narrow(matrix: MatRef<f64>) -> Matrix {
    Matrix::from_fn(matrix.nrows(), matrix.ncols(), |row, out| {
        out.iter_mut().enumerate().for_each(|(column, out)| *out = matrix[(row, column)] as f32);
    })
}

fn failed<E>(_: E) -> Error {
    Error::Input("a decomposition did not converge".into())
}

/// `U`, `S` and `V` of the thin SVD, largest first. Each singular vector is a row.
pub(super) fn svd(matrix: &Matrix) -> Result<(Matrix, Vec<f64>, Matrix)> {
    let svd = wide(matrix)?.thin_svd().map_err(failed)?;
    let values = svd.S().column_vector().iter().copied().collect();
    Ok((narrow(svd.U().transpose()), values, narrow(svd.V().transpose())))
}

/// The real and imaginary parts of each eigenvalue.
pub(super) fn eigenvalues(matrix: &Matrix) -> Result<Vec<(f64, f64)>> {
    Ok(wide(matrix)?.eigenvalues().map_err(failed)?.into_iter().map(|z| (z.re, z.im)).collect())
}

/// `rows · A⁻¹` for a symmetric, positive definite `A`.
pub(super) fn solve(a: &Matrix, rows: &Matrix) -> Result<Matrix> {
    let singular = |_| {
        Error::Input(
            "the keys are not independent: two facts have one prompt, or the corpus is too short"
                .into(),
        )
    };
    let factor = wide(a)?.llt(Side::Lower).map_err(singular)?;
    Ok(narrow(factor.solve(wide(rows)?.transpose()).transpose()))
}
