"""`ddcompile show`: a model's outline, or the tables of some variables."""

import sys
from typing import Annotated

import typer

from ddcompile.cli.options import Let, ModelFile
from ddcompile.cli.sources import Source, read_source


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
    from ddcompile.render import text
    from ddcompile.render.sheets import as_text

    source = read_source(model, let=let)
    most = text.MOST_ITEMS if sys.stdout.isatty() else None  # A pipe gets every line.
    if names:
        print("\n\n".join(_described(source, name, most) for name in names))
        return
    print(as_text(text.model_sections(source.network, most or len(source.network.variables))))
    if source.fit:
        print(f"\n{source.fit}")


def _described(source: Source, name: str, most: int | None) -> str:
    from ddcompile.api.names import variables_named
    from ddcompile.render import statements, text
    from ddcompile.render.sheets import as_text

    network, fit = source.network, source.fit
    if name in network.formulas:
        return as_text([f"let {name} = {statements.Wording(network).expression(network.formulas[name])}"])
    if network.names_parameter(name):
        components = network.resolve(name)[1]
        if fit:
            estimates = fit.parameters()
            return as_text(text.estimate_sections({each: estimates[each] for each in components}))
        parameter = network.parameters[network.components[components[0]][0]]
        return as_text([f"{parameter.name} ~ {statements.Wording(network).prior(parameter)}"])
    return "\n\n".join(_table(source, variable, most) for variable in variables_named(network, name))


def _table(source: Source, name: str, most: int | None) -> str:
    from ddcompile.api.cpt import CPT

    if source.fit is None:
        return CPT(source.network, name).to_string(most)
    heading, newline, rest = source.fit.model.cpt(name).to_string(most).partition("\n")
    return f"{heading}, at the fit's means{newline}{rest}"
