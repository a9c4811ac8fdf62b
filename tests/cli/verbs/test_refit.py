import io

import numpy as np
import pandas as pd

FIT = "fit --config gal --data.path sales.csv --data.target sold --trainer.max_epochs 2 --refit true"


def test_refit_ends_with_a_model_that_knows_the_latest_rows_and_is_not_scored_on_them(zoo):
    days = np.arange(300)
    sold = 10 + 20 * (days > 260) + np.random.default_rng(0).normal(size=300)
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    pd.DataFrame({"date": dates, "sold": sold}).to_csv("sales.csv", index=False)
    tested, final = zoo(FIT).split("Training again")
    assert "Test R²" in tested and "Test R²" not in final and "0 to test" in final
    first, second = (f"--ckpt_path runs/version_{at}/best.ckpt" for at in (0, 1))
    last_rows = [
        pd.read_csv(io.StringIO(zoo.run(f"predict {each} --interval 0.9").out))[-20:]
        for each in (first, second)
    ]
    assert last_rows[0].prediction.mean() < 15 and last_rows[1].prediction.mean() > 25
    assert "No rows were held out" in zoo.error(f"test {second}")
    assert "no effect" in zoo.error(f"{FIT} --data.test_fraction 0")
