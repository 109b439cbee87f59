# torch-mlir ships no types. These stubs give the part that passes use, and leave the rest untyped.
