"""The standard operators as GE's ONNX plugins see them. `table.py` lists what they get wrong."""
