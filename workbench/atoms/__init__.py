"""Sparse autoencoders, and the causal effects of their atoms. The only importer of sae_lens."""

EXPORTS = {
    "ablate_atoms": "ablation",
    "align_atoms": "alignment",
    "atom_cards": "cards",
    "atom_footprints": "footprints",
    "dose_atoms": "doses",
    "edit_atoms": "edits",
    "evaluate_sae": "evaluation",
    "load_sae": "lens",
    "rank_atoms": "ranking",
    "train_sae": "train",
}
KINDS = {
    "atom-ablation": "ablation_result:AtomAblation",
    "atom-alignment": "alignment_result:Alignment",
    "atom-card": "cards_result:AtomCard",
    "atom-cards": "cards_result:AtomCards",
    "atom-doses": "doses_result:AtomDoses",
    "atom-footprints": "footprints_result:Footprints",
    "atom-ranking": "ranking_result:AtomRanking",
    "dictionary": "dictionary:Dictionary",
    "sae-evaluation": "evaluation_result:SaeEvaluation",
    "sae-study": "study_result:SaeStudy",
}
