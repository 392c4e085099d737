"""Local polynomial regression, exact at every query, with no n x n array.

Rows and queries are sorted by their first column. A block of neighbouring queries meets each tile of rows in
its reach as one product, of kernel weights with monomials about the block's centre. A block whose systems
come out ill-conditioned is done again with each query centred on its own window.
"""

import itertools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import chunk_indices, each, even_size, if_any, in_batches, in_chunks, scan, valid_mask, zeros_for
from jaxreg.core.linalg import contract, divide, epsilon, inverse_order, safe_sqrt, whitener
from jaxreg.core.tree import Array, Node, index, join, static
from jaxreg.smoothing.windows import distances, kernel_weights, kth_in_rows, kth_on_line

BLOCK, _TILE = 128, 1024


class Estimates(NamedTuple):
    value: Array
    leverage: Array  # of a row of weight 1 at the query
    variance_ratio: Array | None
    squares: Array | None  # of the smoother's row
    gain: Array  # the smoother's row is weights times this combination of monomials
    centre: Array
    scale: Array


class _Window(NamedTuple):
    at: Array  # (b, d)
    width: Array  # (b, 1)
    nearest: Array  # (b, 1)
    flat: Array  # (b, 1): ties fill the window, and are averaged
    own: Array | None  # (b, 1), a row to leave out


def _exponents(dimensions: int, degree: int) -> list[tuple[int, ...]]:
    """Monomials by rising degree, each as the columns that it multiplies."""
    return [term for k in range(degree + 1) for term in itertools.combinations_with_replacement(range(dimensions), k)]


def monomials(offsets: Array, degree: int) -> Array:
    terms: dict[tuple[int, ...], Array] = {(): jnp.ones_like(offsets[..., 0])}
    for term in _exponents(offsets.shape[-1], degree)[1:]:
        terms[term] = terms[term[:-1]] * offsets[..., term[-1]]
    return jnp.stack(list(terms.values()), -1)


class LocalSmoother(Node):
    X: Array  # (n, d), in rising order of the first column
    weights: Array
    y: Array
    divisor: Array  # (d,), of each column when measuring distance
    width: Array  # the bandwidth, or what the k-th distance is multiplied by
    k: Array | None
    kernel: str = static()
    degree: int = static()
    robustness: Array | None = None

    def at(self, queries: Array, *, errors: bool = False, own: Array | None = None, ordered: bool = False) -> Estimates:
        """Estimates at `queries (m, d)`. `own (m,)` names a row to leave out of each."""
        m = len(queries)
        if not m:
            return index(self.at(self.X[:1], errors=errors), np.s_[:0])
        known = jnp.isfinite(queries).all(-1)
        queries = jnp.where(known[:, None], queries, self.X[0])
        order = np.arange(m) if ordered else jnp.argsort(queries[:, 0])
        windows = index(self.windows(queries, own), order[chunk_indices(m, even_size(m, BLOCK))])
        terms = len(_exponents(self.X.shape[1], 2 * max(self.degree, 1)))
        block_bytes = BLOCK * _TILE * terms * queries.dtype.itemsize  # if each query is centred on its own window
        blocks = in_batches(jax.checkpoint(lambda window: self._block(window, errors)), windows, block_bytes)
        estimates = join(blocks, m)
        if not ordered:
            estimates = index(estimates, inverse_order(order))
        return estimates._replace(value=jnp.where(known, estimates.value, jnp.nan))

    def at_own_rows(self) -> Estimates:
        at = self.at(self.X, ordered=True)
        return at._replace(leverage=jnp.where(self.weights > 0, at.leverage * self._used_weights, 0))

    @property
    def _used_weights(self) -> Array:
        return self.weights if self.robustness is None else self.weights * self.robustness

    def windows(self, queries: Array, own: Array | None = None) -> _Window:
        live, skip = self.weights > 0, int(own is not None)
        wanted = jnp.array([1] if self.k is None else [1, self.k]) + skip  # a row left out is its own nearest
        wanted = jnp.minimum(wanted, live.sum())
        queries = queries / self.divisor
        if self.X.shape[1] == 1:
            x = self.X[:, 0] / self.divisor
            found = jax.vmap(lambda k: kth_on_line(queries[:, 0], x, live, k), out_axes=1)(wanted)
        else:

            @jax.checkpoint
            def of_block(block: Array) -> Array:
                distance = jnp.where(live, distances(queries[block], self.X / self.divisor), jnp.inf)
                return each(lambda k: kth_in_rows(distance, k)[:, 0], wanted).T

            found = in_chunks(of_block, len(queries), max(min(BLOCK, (1 << 18) // len(live)), 1))
        nearest = found[:, :1]
        width = self.width * (jnp.ones_like(nearest) if self.k is None else found[:, 1:])
        flat = (width <= nearest) & (self.k is not None)
        return _Window(queries, width, nearest, flat, None if own is None else own[:, None])

    def weigh(self, window: _Window, rows: Array, positions: Array) -> Array:
        distance, width = distances(window.at, rows), jnp.where(window.width > 0, window.width, 1e-30)
        weights = kernel_weights(self.kernel, distance, width, window.nearest)
        if self.kernel == "tricube" and self.k is not None:
            weights = jnp.where(window.flat, distance <= window.width * (1 + 4 * epsilon(distance)), weights)
        return weights if window.own is None else jnp.where(positions == window.own, 0, weights)

    def _sums(self, window: _Window, centre: Array, scale: Array, errors: bool, depth: float) -> list[Array]:
        """Kernel-weighted sums of monomials about `centre`; Gaussian weights count down to `exp(-depth)`."""
        n, size, count = (len(self.y), even_size(len(self.y), _TILE), len(_exponents(self.X.shape[1], self.degree)))
        radius = window.width * (1 + 8 * epsilon(centre))
        radius = jnp.sqrt(window.nearest**2 + 2 * depth * window.width**2) if self.kernel == "gaussian" else radius
        low, high = lax.stop_gradient(((window.at[:, :1] - radius).min(), (window.at[:, :1] + radius).max()))
        tiles = chunk_indices(n, size)
        tiled = index((self.X / self.divisor, self._used_weights, self.weights, self.y), tiles)

        def of_tile(rows: Array, used: Array, prior: Array, y: Array, positions: Array, fresh: Array) -> list[Array]:
            kernel, used = self.weigh(window, rows, positions), used * fresh
            terms = monomials(jnp.where(used[:, None] > 0, rows - centre, 0) / scale, 2 * self.degree)
            with_y = jnp.concatenate([terms, terms[:, :count] * y[:, None]], -1)
            squared = (used * divide(used, prior), used**2) if errors else ()
            first = contract("bm,mf->bf", kernel, used[:, None] * with_y)
            return [first, *(contract("bm,mf->bf", kernel**2, weight[:, None] * terms) for weight in squared)]

        inputs = (*tiled, tiles, valid_mask(tiles, n))
        empty = zeros_for(jax.eval_shape(of_tile, *index(inputs, 0)))

        def add_tile(total: list[Array], tile: Array) -> tuple[list[Array], None]:
            near = (tiled[0][tile, -1, 0] >= low) & (tiled[0][tile, 0, 0] <= high)
            more = jax.checkpoint(
                lambda: [a + b for a, b in zip(total, of_tile(*(jnp.asarray(part)[tile] for part in inputs)))]
            )
            return if_any(near, more, lambda: total), None

        return scan(add_tile, empty, jnp.arange(len(tiles)))[0]

    def _solve(self, window: _Window, sums: list[Array], centre: Array, scale: Array) -> tuple[Estimates, Array]:
        """The estimates, and the least share that any monomial keeps after the lower ones are taken out."""
        small, large = (_exponents(self.X.shape[1], k) for k in (self.degree, 2 * self.degree))
        pairs = np.array([[large.index(tuple(sorted(a + b))) for b in small] for a in small])
        wanted = ~window.flat | (np.arange(len(small)) == 0)
        products = sums[0][:, pairs] * wanted[:, None] * wanted[:, :, None]
        own = monomials((window.at - centre) / scale, self.degree) * wanted
        whiten = whitener(products, 200 * epsilon(own))
        gain = (whiten * (whiten * own[:, None]).sum(-1, keepdims=True)).sum(1)
        kept = divide(1, jnp.diagonal(whiten, axis1=1, axis2=2) ** 2 * jnp.diagonal(products, axis1=1, axis2=2))
        # Where a monomial was dropped, the estimate stands only if it reproduces that monomial at the query.
        missed = jnp.abs((products * gain[:, None]).sum(-1) - own) > np.sqrt(epsilon(own)) * (1 + jnp.abs(own))
        mark = jnp.where((missed & (kept == 0)).any(-1), jnp.nan, 0)
        forms = [(gain * (part[:, pairs] * gain[:, None]).sum(-1)).sum(-1) + mark for part in sums[1:]]
        variance_ratio, squares = forms or (None, None)
        value, leverage = (gain * sums[0][:, len(large) :]).sum(-1) + mark, (gain * own).sum(-1)
        frame = (jnp.broadcast_to(part, window.at.shape) for part in (centre, scale))
        return Estimates(value, leverage, variance_ratio, squares, gain, *frame), jnp.where(wanted, kept, 1).min()

    def _block(self, window: _Window, errors: bool) -> Estimates:
        double, fixed = window.at.dtype == np.float64, lax.stop_gradient(window)
        centre = (fixed.at.min(0) + fixed.at.max(0)) / 2
        scale = jnp.maximum(fixed.width.max(), jnp.abs(fixed.at - centre).max())
        scale = jnp.where(scale > 0, scale, 1)
        sums = self._sums(window, centre, scale, errors, 50 if double else 25)
        estimates, kept = self._solve(window, sums, centre, scale)
        if self.degree == 0:
            return estimates

        def alone(window: _Window) -> Estimates:
            window, dimensions, depth = index(window, None), self.X.shape[1], 700 if double else 80
            still, plain = lax.stop_gradient((window, self._with(degree=1)))
            squares = [_exponents(dimensions, 2).index((j, j)) for j in range(dimensions)]

            def recentre(frame: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
                centre, scale = frame
                sums = plain._sums(still, centre, scale, False, depth)[0][0]
                shift, square = (divide(sums[1 : 1 + dimensions], sums[0]), divide(sums[np.array(squares)], sums[0]))
                return (centre + scale * shift, scale * safe_sqrt(jnp.maximum(square - shift**2, 1e-4))), None

            size = jnp.maximum(still.width, still.nearest)[0]
            frame = lax.scan(
                cast(Any, recentre), (still.at[0], jnp.where(size > 0, size, 1) + 0 * still.at[0]), length=2
            )[0]
            return index(self._solve(window, self._sums(window, *frame, errors, depth), *frame)[0], 0)

        return if_any(~(kept > (1e-5 if double else 1e-2)), lambda: jax.vmap(alone)(window), lambda: estimates)
