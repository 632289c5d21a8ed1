"""Layout inference. Ops state what they can work with (`rules`), and this package alone chooses.

1. `fixed` spreads the layouts that the user wrote or an explicit instruction needs, and reports conflicts.
2. `choice` settles the other tiles by cost.
3. `rewriting` inserts the conversions that the choices call for, and recomputes cheap values in each layout needed.
4. `buffers` lays out shared memory to suit the accesses.

Before them all, `tensor_memory` lays out the buffers there.
"""

from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.inference.buffers import lay_out_buffers, settle_written_buffers
from tilewright.semantic.inference.choice import choose
from tilewright.semantic.inference.fixed import spread_fixed
from tilewright.semantic.inference.graph import Graph
from tilewright.semantic.inference.rewriting import apply_choices, isolate_cheap_uses, isolate_chosen_products
from tilewright.semantic.inference.tensor_memory import check_fixed_transfers, lay_out_tensor_memory


def infer_layouts(analyses: Analyses) -> None:
    """Gives every tile and buffer of the program a layout. Raises `CompileError` where fixed layouts conflict."""
    program = analyses.program
    analyses.run_all()
    settle_written_buffers(program)
    lay_out_tensor_memory(analyses)
    isolate_chosen_products(program.body)
    graph = Graph(analyses, isolate_cheap_uses(program.body))
    spread_fixed(graph)
    check_fixed_transfers(graph)
    choose(graph)
    apply_choices(graph)
    analyses.invalidate()
    lay_out_buffers(analyses)
