"""Each kind of edit twice: as ours, and as plain functions for `tests.plain.Plain`."""

from contextlib import ExitStack, contextmanager

import torch

import workbench as wb
from tests.analyses import SITE, TEXTS, dictionary
from tests.plain import Plain, content
from workbench.bias.repair.edit import GatedEdit

SOURCE = "The king gave the book to"
CUT = ["input->a0.h2<q>", "m0->a1.h1<k>", "m0->a1.h2<v>", "a0.h2->a1.h1<q>", "m0->m1", "a1.h0->logits"]


def direction(size, seed=0):
    return torch.nn.functional.normalize(
        torch.randn(size, generator=torch.Generator().manual_seed(seed)), dim=0
    )


def intact_runs(model):
    return [(Plain(model).run(ids), content(ids)[:, 0]) for ids in map(model.encode, TEXTS[:2])]


def mean_output(runs, source):
    return torch.cat([run.outputs[source][0, kept] for run, kept in runs]).mean(0)


def zeroed(model):
    def plain(z, ids):
        return z * (torch.arange(4) != 1)[:, None]

    return [wb.zero_ablate(model, "a0.h1")], [("blocks.0.attn.hook_z", plain)], {}


def averaged(model):
    mean = mean_output(intact_runs(model), "m0")
    plain = ("blocks.0.hook_mlp_out", lambda x, ids: torch.where(content(ids), mean, x))
    return [wb.mean_ablate(model, "m0", TEXTS[:2])], [plain], {}


def transplanted(model):
    site = "blocks.0.hook_resid_post"
    donor = Plain(model).run(model.encode(SOURCE)).sites[site][0, -3]

    def plain(x, ids):
        return torch.where(torch.arange(len(ids))[:, None] == len(ids) - 3, donor, x)

    return [wb.patch(model, site, SOURCE, positions=-3)], [(site, plain)], {}


def steered(model):
    site, vector = "blocks.1.mlp.hook_pre", 3 * direction(model.shape.neurons)
    return [wb.add_direction(model, site, vector)], [(site, lambda x, ids: x + vector)], {}


def projected(site, seed=0):
    def make(model):
        unit = direction(model.shape.d_head if "attn.hook" in site else 32, seed)
        plain = (site, lambda x, ids: x - (x @ unit.to(x))[..., None] * unit)
        return [wb.project_out(model, site, unit)], [plain], {}

    return make


def unattended(model):
    site = "blocks.1.attn.hook_pattern"
    plain = (site, lambda pattern, ids: pattern * (torch.arange(len(ids)) != 1))
    return [wb.zero_ablate(model, site, units=1)], [plain], {}


def cut(replacement, names):
    def make(model):
        runs = intact_runs(model)
        block = wb.Circuit.from_edges(model, names).applied(model, replacement=replacement, texts=TEXTS[:2])
        share = replacement == "mean"
        return [block], [], {name: share * mean_output(runs, name.split("->")[0]) for name in names}

    return make


def plain_repair(gated):
    centre, along, reads = map(torch.tensor, (gated.centre, gated.directions, gated._reads))

    def plain(x, ids):
        part, unit = (x - centre) @ reads.to(x), torch.nn.functional.normalize(x, dim=-1)
        for gate, offset in ((gated.gate, gated.offset), (gated.guard, gated.guard_offset)):
            if gate is not None:
                part = part * torch.sigmoid(unit @ torch.tensor(gate).to(x) + offset)[..., None]
        return x - content(ids) * part @ along.T.to(x)

    return gated.site, plain


def repaired(model):
    gated = GatedEdit(
        0, direction(32, 1).numpy(), direction(32, 2).numpy()[:, None], 9 * direction(32, 3).numpy()
    )
    return [gated.applied(model)], [plain_repair(gated)], {}


def atoms(model):
    sae = dictionary()

    def plain(h, ids):
        return h - 3 * content(ids) * sae.encode(h)[..., [5, 15]] @ sae.directions[[5, 15]]

    return [wb.edit_atoms(model, sae, atoms=[5, 15], alpha=3)], [(SITE, plain)], {}


def spliced(model):
    sae = dictionary()
    sae.sae.requires_grad_(False)
    return [sae.applied(model)], [(SITE, lambda h, ids: torch.where(content(ids), sae.sae(h.float()), h))], {}


def dosed(model):
    gates = wb.decompose_gates(model, TEXTS[:4], skip=1, sample_tokens=0)
    unit = torch.tensor(gates.direction(1))
    plain = (SITE, lambda x, ids: x + content(ids) * (x @ unit.to(x))[..., None] * unit.to(x))
    return [gates.applied(model, layer=1, dose=2)], [plain], {}


def nested(model):
    sites = [
        "blocks.0.hook_attn_out",
        "blocks.0.hook_resid_post",
        "blocks.1.attn.hook_q" if model.config.model_type in ("olmo2", "olmo3") else "blocks.1.ln1.hook_out",
        "blocks.1.attn.hook_v",
    ]
    first, *others = (projected(site, seed) for seed, site in enumerate(sites))
    blocks, edits, cuts = [], [], {}
    for ours, plain, carried in (
        make(model)
        for make in (
            first,
            cut("mean", CUT),
            *others,
            cut("zero", ["m0->a1.h1<k>", "a0.h3->logits", "input->m1"]),
        )
    ):
        blocks, edits, cuts = blocks + ours, edits + plain, cuts | carried
    return blocks, edits, cuts


KINDS = {
    "zero": zeroed,
    "mean": averaged,
    "patch": transplanted,
    "direction": steered,
    "keys": projected("blocks.1.attn.hook_k"),
    "norm": projected("blocks.1.ln1.hook_out"),
    "attention": projected("blocks.1.hook_attn_out"),
    "stream": projected("blocks.0.hook_resid_post"),
    "final": projected("ln_final.hook_out"),
    "pattern": unattended,
    "circuit": cut("mean", CUT),
    "repair": repaired,
    "atoms": atoms,
    "splice": spliced,
    "dose": dosed,
    "nested": nested,
}


@contextmanager
def inside(blocks):
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block)
        yield
