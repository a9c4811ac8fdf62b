"""For `benchmarks.ablation`: the plain values to try for each model's tuned numbers. Related ones share a setting."""

_RELEVANCE = [
    "relevance._MULTICLASS_SLACK=0",
    "relevance._RAMP_SPAN=1",
    "relevance._ROWS_PER_RAMP=0.001",
    "relevance._PSEUDO_WEIGHTS=0.001",
    "relevance._LARGEST_CHANGE=1e9; relevance._LEAST_SCALE=1e-9; relevance._MOST_SCALE=1e9",
    "relevance._CHANCE_NATS=1",
    "relevance._FALL_BY_CHANCE=1",
    "relevance._PRIOR_DAMPING=0",
    "relevance._LEAST_PACE=1",
    "relevance._LEAST_RATE_SHARE=1; relevance._ROWS_PER_STEP=1000000000",
]

PLAIN_VALUES: dict[str, list[str]] = {
    "gal": [
        *_RELEVANCE,
        "gal.network._FEW_ROWS=0",
        "gal.network._MOST_PRECISION=1e9",
        "gal.network._REGRESSION_PRECISION=1",
        "gal.network._FIRST_WEIGHTS=1",
        "callbacks.layers.pair.new_units._SHARPEST_ON_ONE_INPUT=0",
    ],
    "hme": [
        *_RELEVANCE,
        "mixture.mixture._TWO_CLASS_PRECISION=0.5",
        "mixture.mixture._REGRESSION_PRECISION=0.5",
        "mixture.mixture._GATE_SHARE=1",
        "mixture.mixture._SHARPNESS=1",
    ],
    "soft_tree": [
        "soft_tree.tree._REGRESSION_LR=0.2",
        "soft_tree.tree._REGRESSION_PRIOR=1",
        "soft_tree.tree._PRIOR_PER_NAT=0",
        "soft_tree.tree._WIDE_LEAF_RIDGE=0",
        "soft_tree.search._OPTIMISM_SHARE=1",
        "soft_tree.search._CUT_OPTIMISM=0",
        "trees.linear._PRIOR_ROWS=0",
    ],
    "soft_forest": [
        "forest.forest._MOST_TIGHTENING=1.0",
        "forest.forest._MOST_DROPOUT=0",
        "forest.forest._TOLERATED_OVERCONFIDENCE=1e9",
        "forest.forest._LEAF_RATE=1",
        "forest.policy._STANDARD_ERRORS=1",
        "trees.linear._PRIOR_ROWS=0",
    ],
    "gal_ensemble": [
        "ensemble.inputs._NUMBER_SCALE=1.0; ensemble.inputs._FLAG_SCALE=1.0",
        "ensemble.inputs._MOST_ANALYSED=0",
        "ensemble.inputs._MOST_TRIANGLES=0",
        "ensemble.rounds._LENGTHS=(1,)",
        "ensemble.rounds._SMALL_TABLE=1e9",
        "ensemble.rounds._LASSO_PER_FEATURE_PER_ROW=0",
        "ensemble.rounds._MOST_PASSES_PER_STEP=1e9",
        "ensemble.ensemble._FIRST_RATE=1; ensemble.ensemble._HIDDEN_RATE=1; ensemble.ensemble._OUTPUT_RATE=1",
        "ensemble.networks._FIRST_SUM_SD=1; ensemble.networks._BIAS_SD=0",
    ],
}
