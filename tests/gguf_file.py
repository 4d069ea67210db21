"""The contents of a GGUF file, to change and to write."""

from dataclasses import dataclass

import gguf
import numpy as np


@dataclass
class Gguf:
    keys: dict
    tensors: dict
    """Each is an array of floats, or a pair of raw bytes and their type."""

    def changed(self, keys=None, tensors=None):
        """None removes an entry."""
        parts = (self.keys | (keys or {}), self.tensors | (tensors or {}))
        return Gguf(*({name: value for name, value in part.items() if value is not None} for part in parts))

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.keys["general.architecture"], **options)
        for key, value in self.keys.items():
            if key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path
