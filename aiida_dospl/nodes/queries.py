"""QueryBuilders for our nodes, to run or to extend. They filter on attributes, and load no array.

The nodes that are found have the tag ``node``.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from aiida import orm
from aiida.common.links import LinkType
from aiida.tools.graph.graph_traversers import traverse_graph

from aiida_dospl.errors import InputError
from aiida_dospl.nodes.lookup import KIND, SPECTRA, among, is_superseded, kind_of, query_from, with_renewals
from aiida_dospl.structures.composition import element_symbol, fraction_limits
from aiida_dospl.structures.lattices import canonical_miller, parse_miller

RESULTS = ("prediction", "predictions", "score", "validation", "scan", "screen")
"""The kinds that are made directly from a model."""
LISTED = (*SPECTRA, "model", *RESULTS)
"""All kinds but the steps in between."""
Row = dict[str, Any]
_ROUNDING = 1e-9  # of an atomic fraction


def find(
    *kinds: str,
    elements: Iterable[str] = (),
    at_least: Mapping[str, float] | None = None,
    at_most: Mapping[str, float] | None = None,
    miller: Any = None,
    band_centre: tuple[float, float] | None = None,
    min_sigma: float | None = None,
    model: orm.Node | None = None,
    group: orm.Group | None = None,
) -> orm.QueryBuilder:
    """The nodes of ``kinds``, or of all that ``list`` shows, which pass every filter.

    :param elements: all of these are present; others may be.
    :param at_least: atomic fractions, as ``{"Pt": 0.25}``; ``at_most`` likewise. An absent element counts as zero.
    :param miller: this surface or an equivalent one.
    :param band_centre: from and to, in eV.
    :param min_sigma: of a score or a validation; a model has that of its cross-validation.
    :param model: made directly from this model.
    :param group: members of this group.
    """
    filters: list[dict[str, Any]] = [{KIND: {"in": list(kinds or LISTED)}}]
    if symbols := [element_symbol(element) for element in ([elements] if isinstance(elements, str) else elements)]:
        filters.append({"attributes.elements": {"contains": symbols}})
    if at_least or at_most:
        lowest, highest = fraction_limits(at_least or {}, at_most or {})
        filters.append({"attributes": {"has_key": "fractions"}})
        filters += [{f"attributes.fractions.{e}": {">=": x - _ROUNDING}} for e, x in lowest.items() if x > 0]
        filters += [{f"attributes.fractions.{e}": {"!>": x + _ROUNDING}} for e, x in highest.items()]
    if miller is not None:
        cubic, hexagonal = ({"==": list(canonical_miller(parse_miller(miller), lattice))} for lattice in (None, "hcp"))
        on_cubic = {"attributes.facet": cubic, "attributes.lattice": {"!==": "hcp"}}
        filters.append({"or": [on_cubic, {"attributes.facet": hexagonal, "attributes.lattice": "hcp"}]})
    if band_centre is not None:
        low, high = map(float, band_centre)
        if not -math.inf < low <= high < math.inf:
            raise InputError(f"{low:g} to {high:g} eV is no range of band centres: give two numbers, the lower first.")
        filters.append({"attributes.band_centre": {"and": [{">=": low}, {"<=": high}]}})
    if min_sigma is not None:
        if not -math.inf < min_sigma <= 1:
            raise InputError(f"No sigma reaches {min_sigma:g}: give a number up to 1, such as 0.9.")
        sigmas = model_sigmas(orm.ArrayData.collection.query({KIND: "model"}, project="id").all(flat=True))
        passing = among(pk for pk, sigma in sigmas.items() if sigma is not None and sigma >= min_sigma)
        filters.append({"or": [{"attributes.sigma": {">=": float(min_sigma)}}, passing]})
    query = orm.QueryBuilder().append(orm.ArrayData, filters={"and": filters}, tag="node", project="*")
    if model is not None:
        makers = among(version.pk for version in with_renewals(model))
        query.append(orm.CalcFunctionNode, with_outgoing="node", tag="step")
        query.append(orm.Node, with_outgoing="step", filters=makers, edge_filters={"label": "model"}, tag="model")
    if group is not None:
        query.append(orm.Group, with_node="node", filters={"id": group.pk}, tag="group")
    return query


spectra, models, predictions = partial(find, *SPECTRA), partial(find, "model"), partial(find, "prediction")
"""Computed or measured spectra, models, and single predictions, each with the filters of :func:`find`."""


def dependents(node: orm.Node, *kinds: str) -> orm.QueryBuilder:
    """Our nodes that descend from a node, or from the calculations that a work chain ran; each once.

    ``with_ancestors`` would return a row for each path, and paths multiply at every step of the training.
    """
    sources = _with_called(node) | _made_from_copies(node)
    reached = traverse_graph(sources, links_forward=[LinkType.INPUT_CALC, LinkType.CREATE])["nodes"]
    return find(*kinds).add_filter("node", among(reached - {node.pk}))


def _with_called(node: Any) -> set[int]:
    """The pks of a node and, if it is a work chain, of all the processes that it ran."""
    return traverse_graph([node.pk], links_forward=[LinkType.CALL_CALC, LinkType.CALL_WORK])["nodes"]


def _made_from_copies(node: orm.Node) -> set[int]:
    """The results of work chains that gave this input to no calculation, as they copied it or reused its equal."""
    results: set[Any] = set()
    if kind_of(node) is None:
        users = {link.node.pk for link in node.base.links.get_outgoing(link_type=LinkType.INPUT_CALC)}
        for chain, _, label in node.base.links.get_outgoing(link_type=LinkType.INPUT_WORK):
            if users.isdisjoint(_with_called(chain)):
                name = label.partition("__")[2]  # A campaign's structures.NAME gives its spectra.NAME.
                outputs = chain.base.links.get_outgoing(link_type=LinkType.RETURN)
                results |= {out.node.pk for out in outputs if name in ("", out.link_label.partition("__")[2])}
    return results


def model_sigmas(pks: Iterable[int]) -> dict[int, float | None]:
    """The latest cross-validated sigma of these models, by pk."""
    query = query_from(pks, "id").append(orm.CalcFunctionNode, with_incoming="start", tag="step")
    query.append(orm.Data, with_incoming="step", filters={KIND: "validation"}, project="attributes.sigma", tag="made")
    return dict(query.order_by({"made": "ctime"}).all())


def rows_of(query: orm.QueryBuilder, limit: int | None = None) -> list[Row]:
    """What a query of this module finds, oldest first; with ``limit``, the newest only.

    ``model`` is the pk of the model that made a result, which is ``superseded`` if that model is.
    """
    attributes = "formula", "elements", "miller", "band_centre", "sigma", "count"
    columns = {"pk": "id", "uuid": "uuid", "label": "label", "kind": KIND} | {n: f"attributes.{n}" for n in attributes}
    query.add_projection("node", list(columns.values()))
    newest = query.order_by({"node": [{"ctime": "desc"}, {"id": "desc"}]}).limit(limit).all()
    rows = [dict(zip(columns, values, strict=True)) for values in reversed(newest)]
    results = query_from([row["pk"] for row in rows if row["kind"] in RESULTS], "id")
    results.append(orm.CalcFunctionNode, with_outgoing="start", tag="step")
    results.append(orm.Node, with_outgoing="step", edge_filters={"label": "model"}, project=["id", "label"])
    makers = {pk: (model, label) for pk, model, label in results.all()}
    sigmas = model_sigmas([row["pk"] for row in rows if row["kind"] == "model"])
    for row in rows:
        row["model"], label = makers.get(row["pk"], (None, row["label"] if row["kind"] == "model" else ""))
        row.update(superseded=is_superseded(label), sigma=sigmas.get(row["pk"], row["sigma"]))
        row |= {name: float(row[name]) for name in ("band_centre", "sigma") if row[name] is not None}  # even if whole
    return rows
