"""A circuit of features as an edit, which sets those features to zero."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from workbench.activations.interventions import Zero
from workbench.errors import WorkbenchError, suggest
from workbench.features.sites import sites_of
from workbench.models.edits import Place, SiteEdit
from workbench.models.hooks import Intervention, where
from workbench.models.model import Model
from workbench.models.points import Site
from workbench.sae.runs import atoms_ablated

if TYPE_CHECKING:
    from workbench.features.results import FeatureCircuit


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureEdit(SiteEdit):
    label = "ablation of features at"
    parts: dict[str, Any]  # an edit for each site

    def change(self, x: Tensor, site: Site, place: Place | None) -> Tensor:
        return self.parts[site.name].apply(x, site, place)


def ablated(model: Model, found: "FeatureCircuit", names: Any, dictionaries: Any) -> Intervention:
    """`FeatureCircuit.applied`."""
    table, made = found.nodes[found.nodes["feature"] >= 0], found.provenance["options"]["dictionaries"]
    if names is not None:
        names = [names] if isinstance(names, str) else list(names)
        for name in set(names) - set(table["node"]):
            raise WorkbenchError(f"This circuit has no feature {name!r}.{suggest(str(name), table['node'])}")
        table = table[table["node"].isin(names)]
    if table.empty:
        raise WorkbenchError(
            "There is no feature to ablate, and an error node cannot be. Name some features."
        )
    sites = sites_of(model, dictionaries or vars(found).get("_dictionaries"), None)[1:]
    if made != {each.site.name: each.attached.dictionary.digest for each in sites if each.attached}:
        raise WorkbenchError(
            "Give dictionaries=, as the circuit was found with: a saved one does not hold them."
        )
    if not made and sum(len(each.lengths) for each in sites) != found.candidates:
        raise WorkbenchError(
            f"These are neurons of {found.provenance['model']}, which has another shape. Load it."
        )
    parts = {}
    for each in sites:
        if chosen := sorted(table["feature"][table["site"] == each.site.name].tolist()):
            at = each.attached
            parts[each.site] = (
                Zero(**where(model, [each.site], skip=1, units=chosen))
                if at is None
                else atoms_ablated(model, at.dictionary, chosen, site=each.site.name, reach=at).edit
            )
    return Intervention(
        model, FeatureEdit(sites=tuple(parts), parts={site.name: edit for site, edit in parts.items()})
    )
