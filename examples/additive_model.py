"""An additive logistic model from a frame: fit it, test whether a term bends, and plot the terms."""

import numpy as np
import pandas as pd

import jaxreg as jr
from jaxreg import plot

rng = np.random.default_rng(0)
n = 2000
people = pd.DataFrame(
    {"age": rng.uniform(20, 80, n), "bmi": rng.normal(27, 4, n), "smoker": rng.choice(["no", "yes"], n)}
)
log_odds = (people.age - 60) / 15 + ((people.bmi - 25) / 6) ** 2 + (people.smoker == "yes") - 1
people["ill"] = log_odds + rng.logistic(size=n) > 0

# REML chooses how smooth each curve is. Age acts in a straight line here, so its edf is near 1.
fit = jr.fit(jr.GAM(family="binomial"), "ill ~ s(age) + s(bmi) + smoker", people)
print(fit)

straight = jr.fit(jr.GLM("binomial"), "ill ~ age + bmi + smoker", people)
print(jr.anova(straight, fit))

plot.terms(fit, people)[0].figure.savefig("terms.png")
