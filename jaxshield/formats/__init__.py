"""Model files. `files` has `load` and `save`, which choose a format by its suffix.

| Formats | `bif`, `xmlbif`, `uai`, `hugin`, `netica`, `xdsl`, and `native` for JSON |
| `syntax` | text into words, blocks, comments and XML elements |
| `reading` | the drafts that a reader fills in, and their checks |
| `writing` | a model made fit for a format, before its writer spells it out |
| `common` | what both directions need |

Three terms are used throughout:

- The *extras* are what a file holds that a model does not compute with, such as equations and
  colours. They are kept as `Part`s in the `Details`, and written again in the same format.
- The *note* is a property that `save` adds to a file, for what the format has no field for.
- A *stand-in* is a node without a table that takes the place of a decision or a utility.
"""
