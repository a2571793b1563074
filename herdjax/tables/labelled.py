"""xarray's arrays, datasets and trees, and ArviZ's InferenceData. Their rows are found by the names of their dims."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from herdjax.tables.field import Field, Reduction, as_field, on_host, stack

_ROW_DIMS = {"chain", "draw", "sample"}


class Labelled:
    """Of several groups the posterior is read, and the others that hold the same draws follow it."""

    allows_missing = True

    def __init__(self, native: Any, chains: bool) -> None:
        import xarray as xr

        self.native, self.groups, self.data = native, _groups(native), matched_group(native)
        self.lone = isinstance(self.data, xr.DataArray)
        variables = {"data": self.data} if self.lone else self.data.data_vars
        self.dims = _row_dims(list(dict.fromkeys(dim for x in variables.values() for dim in x.dims)), chains)
        firsts = {x.dims[0] for x in variables.values() if x.dims}
        if len(firsts) > 1 and not _ROW_DIMS & set(self.dims) and not chains:
            raise ValueError(
                f"The variables start with different dims, {sorted(map(str, firsts))}, so any could be the rows. "
                "Rename the one that is to 'sample'."
            )
        self.row_shape: tuple[int, ...] = tuple(self.data.sizes[dim] for dim in self.dims)
        # Sorted as the keys of a pytree are, so that scores may come in a dict. A variable with no rows is a constant.
        self.variables = {
            name: variables[name].transpose(*self.dims, ...)
            for name in sorted(variables, key=str)
            if set(self.dims) <= set(variables[name].dims)
        }

    def fields(self) -> list[Field]:
        return [as_field(str(name), np.asarray(x), len(self.dims)) for name, x in self.variables.items()]

    def take(self, indices: Any) -> Any:
        where = np.unravel_index(on_host(indices, "xarray data"), self.row_shape)
        if not self.groups:
            return self._rows_of(self.data, where)
        groups = {name: self._group_at(name, x, where) for name, x in self.groups.items() if "warmup" not in name}
        if not hasattr(self.native, "children"):
            return type(self.native)(attrs=self.native.attrs, **groups)
        return type(self.native).from_dict(groups, name=self.native.name)

    def _group_at(self, name: str, group: Any, where: tuple[np.ndarray, ...]) -> Any:
        """The chosen rows of a group that has the posterior's draws, in whatever order. Any other group is whole."""
        # The prior's own draws are numbered like the posterior's, but log_prior is evaluated at the posterior's.
        if "prior" in name.replace("log_prior", "") or not set(self.dims) <= set(group.dims):
            return group
        places = []
        for dim, chosen in zip(self.dims, where, strict=True):
            ours, theirs = self.data.get_index(dim), group.get_index(dim)
            if not ours.equals(theirs) and not len(set(ours) & set(theirs)) == len(ours) == len(theirs):
                return group
            places.append(chosen if ours.equals(theirs) else theirs.get_indexer(ours[chosen]))
        return self._rows_of(group, tuple(places))

    def _rows_of(self, data: Any, where: tuple[np.ndarray, ...]) -> Any:
        import xarray as xr

        if len(self.dims) == 1:
            return data.isel({self.dims[0]: where[0]}).transpose(self.dims[0], ...)
        joined = "draw" if "sample" in data.dims else "sample"  # a model may have a dim of that name already
        data = data.assign_coords({dim: data[dim] for dim in self.dims})  # positions, where there are no labels
        taken = data.isel({dim: xr.Variable(joined, places) for dim, places in zip(self.dims, where, strict=True)})
        return taken.transpose(joined, ...)

    def _by_name(self, values: dict[Any, Any]) -> Any:
        return values["data"] if self.lone else values

    def map_rows(self, f: Callable[[Any], Any]) -> Any:
        arrays = {name: np.asarray(x) for name, x in self.variables.items()}
        rows = ({name: x[place] for name, x in arrays.items()} for place in np.ndindex(self.row_shape))
        return stack([f(self._by_name(row)) for row in rows])

    def reduce(self, f: Reduction, levels: Any = None) -> Any:
        import xarray as xr

        results = {}
        for name, x in self.variables.items():
            cell = x.isel({self.dims[0]: 0})
            coords = {key: coord for key, coord in cell.coords.items() if self.dims[0] not in x[key].dims}
            dims = ("quantile",) * np.ndim(levels) + cell.dims
            coords |= {} if levels is None else {"quantile": levels}
            results[name] = xr.DataArray(f(str(name), np.asarray(x)), coords, dims, x.name)
        return results["data"] if self.lone else xr.Dataset(results)

    def as_arrays(self, other: Any) -> Any:
        """xarray's weights or scores as plain arrays, with their dims in the order of the data's."""
        given = Labelled(other, len(self.dims) == 2)
        orders = {key: self.variables[key].dims if key in self.variables else self.dims for key in given.variables}
        return given._by_name(
            {
                key: np.asarray(x.transpose(*orders[key], ..., missing_dims="ignore"))
                for key, x in given.variables.items()
            }
        )


def is_labelled(data: Any) -> bool:
    xr = sys.modules.get("xarray")  # whoever has such data has imported it
    if xr is None:
        return False
    if isinstance(data, dict):
        return bool(data) and all(isinstance(x, xr.DataArray) and _ROW_DIMS & set(x.dims) for x in data.values())
    return isinstance(data, (xr.DataArray, xr.Dataset, getattr(xr, "DataTree", ()))) or _is_inference_data(data)


def _is_inference_data(data: Any) -> bool:
    return isinstance(data, Mapping) and any(kind.__name__ == "InferenceData" for kind in type(data).__mro__)


def matched_group(data: Any) -> Any:
    """The DataArray or Dataset that is read: of several groups, the posterior."""
    xr, groups = sys.modules["xarray"], _groups(data)
    if groups and "posterior" not in groups:
        names = [name for name in groups if name != "."]
        raise ValueError(f"data has no posterior, only the groups {names}. Pass one of them.")
    data = groups["posterior"] if groups else data
    if isinstance(data, xr.DataArray | xr.Dataset):
        return data
    return data.to_dataset() if hasattr(data, "to_dataset") else xr.Dataset(data)


def _groups(data: Any) -> dict[str, Any]:
    """By their paths, of which a tree's root has "."."""
    if _is_inference_data(data):
        return dict(data)
    is_tree = hasattr(type(data), "children") and data.children
    return {node.relative_to(data): node.to_dataset() for node in data.subtree} if is_tree else {}


def _row_dims(dims: list[Any], chains: bool) -> tuple[Any, ...]:
    if "chain" in dims and "draw" in dims:
        return "chain", "draw"
    if chains and len(dims) > 1 and ("sample" not in dims or "chain" in dims):
        first, second, *_ = sorted(dims, key=lambda dim: (dim != "chain", dim != "sample"))
        return first, second
    if chains:
        raise ValueError(f"chains=True is for data with (chain, draw) dims, and this has {dims}. Leave it out.")
    if "chain" in dims and len(dims) > 1:
        raise ValueError(f"data has the dims {dims}. Rename the one that counts draws to 'draw', or pass chains=True.")
    if not dims:
        raise ValueError("data has no dims, but it must have an axis of rows.")
    return (next((dim for dim in ("draw", "sample") if dim in dims), dims[0]),)
