"""`ddcompile show`: a model's outline, or the tables of some variables."""

import sys
from typing import Annotated

import typer

from ddcompile.cli.options import Let, ModelFile
from ddcompile.cli.sources import read_source


def show(
    model: ModelFile,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="A variable, parameter or formula to show.")
    ] = None,
    let: Let = None,
) -> None:
    """List a model's variables and parameters, or print their CPTs.

    Name a variable for its CPT, or a parameter for its prior. A fit shows the posterior instead.

    Examples:
      ddcompile show models/diagnosis.ddm
      ddcompile show models/sprinkler.ddm Wet
    """
    from ddcompile.api.cpt import CPT
    from ddcompile.render import statements, text
    from ddcompile.render.sheets import Section, as_text

    source = read_source(model, let=let)
    network, fit = source.network, source.fit
    most = text.MOST_ITEMS if sys.stdout.isatty() else None  # A pipe gets every line.

    def sections(name: str) -> list[Section]:
        if fit and name in network.parameters:
            estimates = fit.parameters()
            return text.estimate_sections({each: estimates[each] for each in network.resolve(name)[1]})
        if name in network.parameters:
            return [f"{name} ~ {statements.Wording(network).prior(network.parameters[name])}"]
        if name in network.formulas:
            return [f"let {name} = {statements.Wording(network).expression(network.formulas[name])}"]
        if fit:
            heading, *rest = fit.model.cpt(name)._sections(most)
            return [f"{heading}, at the fit's means", *rest]
        return CPT(network, name)._sections(most)

    shown = (
        list(map(sections, names))
        if names
        else [text.model_sections(network, most or len(network.variables))]
    )
    shown += [fit._sections()] if fit and not names else []
    print("\n\n".join(map(as_text, shown)))
