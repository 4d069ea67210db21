"""Names for pyarrow's classes, which come without type information."""

from typing import Any, TypeAlias

DataType: TypeAlias = Any
Array: TypeAlias = Any
Schema: TypeAlias = Any
Table: TypeAlias = Any
