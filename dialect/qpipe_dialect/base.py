"""What all ops of the dialect share."""

from torch_mlir.dialects import ext

from qpipe_dialect.attributes import Qpipe
from qpipe_dialect.errors import Error


class Op(Qpipe.Operation, traits=[ext.Pure]):
    """IRDL has no optional attributes. Those that a docstring calls optional are plain ones, which `check` verifies."""

    def check(self) -> None:
        """Raises `Error` with the first rule that the op breaks."""
        raise NotImplementedError

    def verify_invariants(self) -> bool:
        try:
            self.check()
        except Error as error:
            rule = str(error)
        except (AttributeError, LookupError, TypeError, ValueError):  # IRDL lets any content into an array attribute
            rule = "an attribute has the wrong form"
        else:
            return True
        self.location.emit_error(f"'{self.OPERATION_NAME}' op: {rule}")
        return False
