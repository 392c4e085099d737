"""Piecewise-linear paths from knot to knot, for one training set."""

import jax.numpy as jnp
from jax import lax

from jaxreg.core.flow import batch_max
from jaxreg.core.linalg import divide, epsilon
from jaxreg.core.tree import Array, Node
from jaxreg.data.columns import Gram
from jaxreg.solvers.active_basis import ActiveBasis


class Knots(Node):
    """Unused places repeat the last knot."""

    lam: Array  # (capacity,)
    coef: Array  # (capacity, p)
    finished: Array


class _Walk(Node):
    basis: ActiveBasis
    coef: Array
    correlation: Array
    lam: Array
    knots: Array
    coefs: Array
    position: Array
    turn: Array


def walk(
    gram: Gram,
    products: Array,
    price: Array,
    rank: Array,
    *,
    kind: str,
    stop: Array,
    sizes: tuple[int, int],
    traced_through: bool,
) -> Knots:
    """Follow the path down to `lam = stop`. Column j joins when its correlation reaches `lam * price[j]`.

    `sizes` bounds the active columns and the knots. A loop `traced_through` has a fixed length, for derivatives.
    """
    alive, (most_active, capacity) = price > 0, sizes
    top = divide(jnp.abs(products), price).max()
    tie = 64 * epsilon(products) * lax.stop_gradient(top)

    def regress(s: _Walk) -> tuple[ActiveBasis, Array, Array, Array]:
        j = jnp.where(s.basis.can_join(alive), divide(jnp.abs(s.correlation), price), -1).argmax()
        basis = s.basis.add(gram, j, products[j], s.lam > 0)
        correlation = jnp.where(basis.can_join(alive) & (basis.size < rank), products - basis.solution, 0)
        return basis, basis.coef, correlation, divide(jnp.abs(correlation), price).max()

    def slide(s: _Walk) -> tuple[ActiveBasis, Array, Array, Array]:
        basis, direction = s.basis, s.basis.solution
        signs = jnp.array([[1], [-1]], products.dtype)
        gap, closing = s.lam * price - signs * s.correlation, price - signs * direction
        joins = basis.can_join(alive) & (basis.size < rank) & (closing > 64 * epsilon(gap) * price)
        to_join = jnp.where(joins, divide(jnp.where(gap > tie * price, gap, 0), closing), jnp.inf)
        distance = to_join.min(0)
        if kind != "lar":
            backwards = basis.active & (direction * basis.right < 0)
            distance = jnp.where(backwards, divide(jnp.abs(s.coef), jnp.abs(direction)) * (kind == "lasso"), distance)
        j = distance.argmin()
        ends = distance[j] >= s.lam - tie
        move, leaves = jnp.where(ends, s.lam, distance[j]), basis.active[j] & ~ends
        coef = s.coef + move * basis.coef
        coef = coef.at[j].multiply(~leaves) if kind == "lasso" else coef
        correlation = s.correlation - move * jnp.where(basis.active, basis.right, direction)
        basis = basis.add(gram, j, signs[to_join[:, j].argmin(), 0] * price[j], ~leaves & ~ends)
        if traced_through:
            basis = basis.drop(gram, j, leaves)
        elif kind != "lar":  # a loop of one turn or none, since a branch would copy the table
            basis, _ = lax.while_loop(
                lambda own: own[1], lambda own: (own[0].drop(gram, j, leaves), False), (basis, batch_max(leaves))
            )
        return basis, coef, correlation, s.lam - move

    def advance(s: _Walk) -> _Walk:
        basis, coef, correlation, lam = regress(s) if kind == "stepwise" else slide(s)
        lam = jnp.where(lam > tie, lam, 0)
        position = s.position + ((s.lam > 0) if kind == "stepwise" else (lam < s.lam))
        return _Walk(
            basis,
            coef,
            correlation,
            lam,
            s.knots.at[position].set(lam),
            s.coefs.at[position].set(coef),
            position,
            s.turn + 1,
        )

    def going(s: _Walk) -> Array:
        return (s.lam > stop) & (s.position < capacity - 1) & (s.turn < 4 * capacity)

    coefs, zero = jnp.zeros((capacity, len(products)), products.dtype), jnp.zeros_like(products)
    s = _Walk(
        ActiveBasis.empty(most_active, products), zero, products, top, jnp.full(capacity, top), coefs, jnp.int32(0), 0
    )
    if traced_through:
        s = lax.fori_loop(0, 2 * capacity, lambda _, s: lax.cond(going(s), advance, lambda s: s, s), s)
    else:
        # Every set walks on until all may stop: a loop that masked some would copy their tables at each turn.
        s = lax.while_loop(lambda s: batch_max(going(s)), advance, s)
    used = jnp.minimum(jnp.arange(capacity), s.position)
    return Knots(s.knots[used], s.coefs[used], s.lam <= stop)
