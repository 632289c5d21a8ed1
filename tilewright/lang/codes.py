"""The stable code of every diagnostic. A code is never renumbered or reused."""

from enum import StrEnum


class Code(StrEnum):
    # Reading the text
    SYNTAX = "E0001"
    INDENTATION = "E0002"
    ENCODING = "E0003"
    LIMIT = "E0004"
    # Names and structure
    UNKNOWN_NAME = "E0101"
    DUPLICATE = "E0102"
    IMPORT = "E0103"
    MISPLACED = "E0104"
    SIGNATURE = "E0105"
    ARGUMENTS = "E0106"
    MAYBE_UNSET = "E0107"
    LAUNCH = "E0108"
    PARAMETER = "E0109"
    # Types and values
    TYPE = "E0201"
    DTYPE = "E0202"
    SHAPE = "E0203"
    BROADCAST = "E0204"
    EXTENT = "E0205"
    NOT_STATIC = "E0206"
    LITERAL_RANGE = "E0207"
    LOSSY = "E0208"
    MERGE = "E0209"
    INDEX = "E0210"
    READ_ONLY = "E0211"
    STATIC_ASSERT = "E0212"
    REQUIRE = "E0213"
    NEGATIVE_INDEX = "W0201"
    # Layouts
    LAYOUT = "E0301"
    LAYOUT_CONFLICT = "E0302"
    CONVERSION = "E0303"
    # The explicit level
    TARGET = "E0401"
    INSTRUCTION = "E0402"
    TMA = "E0403"
    SHARED_MEMORY = "E0404"
    ROLE = "E0405"
    REGISTERS = "E0406"
    IN_FLIGHT = "E0407"
    NEVER_SIGNALLED = "E0408"
    EXPECTED_BYTES = "E0409"
    ARRIVAL_COUNT = "E0410"
    TENSOR_MEMORY = "E0411"
    IGNORED_STAGES = "W0401"
    PROMOTED_DOT = "W0402"
    # The assembler
    ASSEMBLER = "E0501"
    SPILL = "W0501"
    SERIALIZED = "W0502"
    # Gradients
    NO_GRADIENT = "E0601"
    # Notes
    STATIC_PRINT = "N0001"
