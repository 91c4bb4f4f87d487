"""The one boundary between the user's call and everything that traces or runs it.

`resolving` names a call's arguments, and `leaves` splits them into arrays and the rest. The function then runs on
`copies` of them, while a `snapshot` watches the user's own objects. What it returned and what it changed is its
`outcome`, which is either committed, as the plain call would have left it, or discarded.
"""
