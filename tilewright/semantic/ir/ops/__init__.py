"""Every op of the IR, each declared once with its types, traits, layout rule and effects."""

from tilewright.semantic.ir.ops.asynchronous import *
from tilewright.semantic.ir.ops.control import *
from tilewright.semantic.ir.ops.debugging import *
from tilewright.semantic.ir.ops.gradients import *
from tilewright.semantic.ir.ops.memory import *
from tilewright.semantic.ir.ops.mma import *
from tilewright.semantic.ir.ops.moves import *
from tilewright.semantic.ir.ops.reductions import *
from tilewright.semantic.ir.ops.shapes import *
from tilewright.semantic.ir.ops.sorting import *
from tilewright.semantic.ir.ops.tcgen05 import *
from tilewright.semantic.ir.ops.tensor_memory import *
from tilewright.semantic.ir.ops.values import *
