"""Following a NaN back from an output to the operation that made it.

`find.py` runs the call and picks an element of its outputs. `chase.py` follows that element backward, across single
operations (`elements.py`) and into and out of calls and loops (`levels.py`). `explaining.py` makes the report.
"""
