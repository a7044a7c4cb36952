"""Boolean indexing, as far as it needs no shape that depends on data.

`x[keep]` gets a size of its own, which stands for the mask's: every row stays in its place, and
those that are not kept hold nothing. Such a tensor may only go through ops that treat its rows
one by one, and end in an indexed write, which is then masked.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from aot.errors import AuthorError, Origin
from aot.ir.expr import Checked, Expr, Tensor, all_of, index_value
from aot.ir.index import Index, Size, as_index, product, unravel
from aot.ir.node import Node, rewrite
from aot.ir.tensor import Computed, positions
from aot.trace.refusal import current_line, watched
from aot.trace.sizes.path import Path
from aot.trace.tensors.maps import Position, Shape
from aot.trace.tensors.view import Storage, View, generate

# With torch's pointwise ops, those that treat rows one by one as long as their result keeps them.
_ROWWISE = {"to", "to_copy", "type_as", "clone", "contiguous", "detach", "copy", "where"}
_ROWWISE |= {"floor_divide", "zeros_like", "ones_like", "full_like", "one_hot"}
_ROWWISE |= {"unsqueeze", "select", "slice", "sum", "mean", "amax", "amin"}
# These take picked rows only as indices or values, not as what is indexed.
_INDEXING = {"index", "index_put", "index_put_impl", "embedding"}


class Selections:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._origin: Origin | None = None
        self._sizes: dict[Tensor, Size] = {}
        self._masks: dict[Index, View] = {}
        # The tensors that `places` made: for each, its size and its dimension of the mask.
        self._places: dict[Storage, tuple[Index, int]] = {}

    @property
    def full_sizes(self) -> dict[Size, Index]:
        return {size: product(self._masks[as_index(size)].shape) for size in self._sizes.values()}

    def occur_in(self, nodes: Iterable[Node]) -> bool:
        return any(not node.free.isdisjoint(self._sizes.values()) for node in nodes)

    def refusal(self) -> AuthorError:
        return AuthorError(
            "indexing by a mask gives a shape that depends on the data",
            "Keep the shape, and mask with torch.where. Masked rows may only go through "
            "elementwise ops into a masked write, as in y[keep] = 2 * x[keep].",
            self._origin,
        )

    def check_rows(
        self, name: str, is_pointwise: bool, inputs: Sequence[object], results: Sequence[object]
    ) -> None:
        """Refuse an op that mixes, moves or counts the rows that a mask has picked."""

        def picked(value: object) -> list[Node]:
            sizes = value.shape if isinstance(value, View) else [value]
            return [x for x in sizes if isinstance(x, Node) and self.occur_in([x])]

        sizes = {size for x in inputs for size in picked(x)}
        if not sizes or name in ("zeros", "new_zeros"):  # which gradients start from
            return
        if name.strip("_") in _INDEXING:
            is_sound = not picked(inputs[0])
        else:
            is_rowwise = is_pointwise or name.strip("_") in _ROWWISE
            is_sound = is_rowwise and all(picked(x) == [*sizes] for x in results)
        if not is_sound or any(picked(x) for x in inputs if not isinstance(x, View)):
            raise watched(self.refusal())

    def places(self, mask: View) -> list[View]:
        """What `nonzero` would give: one tensor of positions for each dimension."""
        self._origin = current_line()
        contents = mask.as_tensor()
        size = self._sizes.setdefault(contents, Size(f"kept {len(self._sizes)}"))
        self._masks[as_index(size)] = View.of(contents)
        self._path.add_unknown(size, self._path.example(product(mask.shape)))

        def along(dim: int) -> View:
            places = generate([size], lambda index: index_value(unravel(index[0], mask.shape)[dim]))
            self._places[places.storage] = as_index(size), dim
            return places

        return [along(dim) for dim in range(mask.rank)]

    def is_kept(self, shape: Shape, index: Position) -> Expr:
        masks = [(self._masks.get(extent), at) for extent, at in zip(shape, index, strict=True)]
        return all_of(*(mask.load(unravel(at, mask.shape)).ne(0) for mask, at in masks if mask))

    def unchecked_where_dropped(self, result: View) -> View:
        """A row that is not picked may hold a zero divisor or a bad index, and must not fail."""
        tensor = result.storage.tensor
        if not (isinstance(tensor, Computed) and self.occur_in(tensor.shape)):
            return result
        is_dropped = ~self.is_kept(tensor.shape, positions(tensor.axes))

        def excused(node: Node) -> Node:
            if isinstance(node, Checked):
                return node.unless(is_dropped)
            return node

        guarded = rewrite(tensor, excused)
        return result if guarded is tensor else replace(result, storage=Storage(guarded))

    def known_place(self, labels: View, index: Position, needed: Expr) -> tuple[Index, Expr] | None:
        """A position from `places` is a plain index, which needs no check."""
        if labels.storage not in self._places:
            return None
        size, dim = self._places[labels.storage]
        return unravel(index[-1], self._masks[size].shape)[dim], needed
