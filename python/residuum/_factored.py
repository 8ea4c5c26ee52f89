"""Matrices of low rank, kept as their two factors."""

from functools import cached_property
from typing import Any

import numpy as np

from ._arrays import ArrayLike, Floats, floats
from ._missing import NamesOurs
from ._native import InputError


class FactoredMatrix(NamesOurs):
    """The product `A @ B`, which is never formed unless `AB` is read. Any leading axes are a batch."""

    # NumPy then leaves `array @ factored` to this class.
    __array_ufunc__ = None

    def __init__(self, A: ArrayLike, B: ArrayLike) -> None:
        left, right = floats(A, "a factor"), floats(B, "a factor")
        if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[-2]:
            raise InputError(f"factors of the shapes {left.shape} and {right.shape} have no product")
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        self.A: Floats = np.broadcast_to(left, batch + left.shape[-2:])
        self.B: Floats = np.broadcast_to(right, batch + right.shape[-2:])
        self.ldim, self.mdim, self.rdim = left.shape[-2], left.shape[-1], right.shape[-1]
        self.shape = (*batch, self.ldim, self.rdim)
        self.ndim = len(self.shape)

    @property
    def AB(self) -> Floats:
        return self.A @ self.B

    @property
    def BA(self) -> Floats:
        return self.B @ self.A

    @property
    def T(self) -> "FactoredMatrix":
        return FactoredMatrix(self.B.swapaxes(-1, -2), self.A.swapaxes(-1, -2))

    def __matmul__(self, other: "ArrayLike | FactoredMatrix") -> Any:
        if isinstance(other, FactoredMatrix):
            return (self @ other.A) @ other.B
        other = floats(other, "a factor")
        if other.ndim == 1:
            return (self.A @ (self.B @ other[:, None]))[..., 0]
        # The narrower of the two inner dimensions stays between the factors.
        return FactoredMatrix(self.A, self.B @ other) if self.rdim > self.mdim else FactoredMatrix(self.AB, other)

    def __rmatmul__(self, other: ArrayLike) -> Any:
        other = floats(other, "a factor")
        return self.T @ other if other.ndim == 1 else (self.T @ other.swapaxes(-1, -2)).T

    def __mul__(self, factor: float) -> "FactoredMatrix":
        return FactoredMatrix(self.A * float(factor), self.B)

    __rmul__ = __mul__

    def __getitem__(self, index: Any) -> "FactoredMatrix":
        """An index of a row or a column keeps that axis."""
        index = index if isinstance(index, tuple) else (index,)
        if any(one is Ellipsis for one in index):
            at = [one is Ellipsis for one in index].index(True)
            named = sum(one is not None for one in index) - 1
            index = (*index[:at], *[slice(None)] * (self.ndim - named), *index[at + 1 :])
        index += (slice(None),) * (self.ndim - sum(one is not None for one in index))
        rows, columns = ([one] if np.ndim(one) == 0 and not isinstance(one, slice) else one for one in index[-2:])
        return FactoredMatrix(self.A[index[:-2]][..., rows, :], self.B[index[:-2]][..., columns])

    @cached_property
    def _svd(self) -> tuple[Floats, Floats, Floats]:
        (left, small_left), (right, small_right) = np.linalg.qr(self.A), np.linalg.qr(self.T.A)
        u, values, vh = np.linalg.svd(small_left @ small_right.swapaxes(-1, -2), full_matrices=False)
        return left @ u, values, right @ vh.swapaxes(-1, -2)

    def svd(self) -> tuple[Floats, Floats, Floats]:
        """`U`, `S` and `V`, such that the matrix is `U · diag(S) · Vᵀ`."""
        return self._svd

    U = property(lambda self: self._svd[0])
    S = property(lambda self: self._svd[1])
    V = property(lambda self: self._svd[2])

    @property
    def eigenvalues(self) -> Any:
        """Those of a square matrix that need not be zero, as complex numbers."""
        return np.linalg.eigvals(self.BA).astype(np.complex64)

    def norm(self) -> Any:
        """The Frobenius norm."""
        return np.linalg.norm(self.S, axis=-1)

    def get_corner(self, k: int = 3) -> Floats:
        return self[..., :k, :k].AB

    def __repr__(self) -> str:
        return f"<residuum.FactoredMatrix of shape {self.shape} through {self.mdim} dimensions>"
