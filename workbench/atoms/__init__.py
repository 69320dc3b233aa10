"""Sparse autoencoders, and the causal effects of their atoms. The only importer of sae_lens."""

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
