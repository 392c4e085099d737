"""A trial's Cox model, from a frame to a table, survival curves and a file that another process predicts with."""

import subprocess
import sys

import numpy as np
import pandas as pd

import jaxreg as jr
from jaxreg import plot

rng, n = np.random.default_rng(0), 200
trial = pd.DataFrame({"age": rng.uniform(40, 80, n), "arm": rng.choice(["control", "drug"], n)})
trial["stage"] = rng.choice(["early", "late"], n)
hazard = np.where(trial.stage == "late", 0.3, 0.1) * np.exp(0.04 * (trial.age - 60) - 0.5 * (trial.arm == "drug"))
death, follow_up = rng.exponential(1 / hazard), rng.uniform(3, 8, n)
trial["years"], trial["died"] = np.minimum(death, follow_up), death < follow_up

# Each stage has its own baseline hazard.
fit = jr.fit(jr.GLM("cox"), "Surv(years, died) ~ arm + age + strata(stage)", trial)
print(fit)

patients = pd.DataFrame({"age": 65, "arm": ["control", "drug"] * 2, "stage": ["early", "early", "late", "late"]})
ax = plot.survival(fit, patients, labels=patients.stage + " stage, " + patients.arm)
ax.set(xlabel="years", title="Survival of a patient aged 65")
ax.figure.savefig("survival.png")

jr.save(fit, "trial.jaxreg")
CLINIC = """
import jaxreg as jr
patient = {"age": [72], "arm": ["drug"], "stage": ["late"]}
print("Survival at 1, 3 and 5 years:", jr.load("trial.jaxreg").survival(patient, [1, 3, 5])[0].round(2))
"""
print(subprocess.check_output([sys.executable, "-c", CLINIC], text=True))
