"""A tariff for claim frequency, from a frame to a table, a plot and a file that another process quotes with."""

import subprocess
import sys

import numpy as np
import pandas as pd

import jaxreg as jr
from jaxreg import plot

# A row for each age and area, with the years insured and the claims made in them.
rng = np.random.default_rng(0)
cells = pd.DataFrame([{"age": age, "area": area} for age in range(18, 85) for area in ("country", "suburb", "town")])
cells["years"] = rng.uniform(50, 200, len(cells))
rate = 0.1 * cells.area.map({"country": 1, "suburb": 1.3, "town": 1.8}) * (1 + 2 * np.exp((18 - cells.age) / 8))
cells["claims"] = rng.poisson(rate * cells.years)

# The offset makes it a model of claims per year.
context = {"bands": [17, 22, 30, 45, 65, 100]}
tariff = jr.fit(jr.GLM("poisson"), "claims ~ cut(age, bands) + area + offset(log(years))", cells, context=context)

# The first row is the base rate, and each other row multiplies it.
print(np.exp(tariff.to_frame()[["coef", "lower", "upper"]]).rename(columns={"coef": "relativity"}).round(2))

by_age = jr.fit(jr.GLM("poisson"), "claims ~ cut(age, bands) + offset(log(years))", cells, context=context)
ax = plot.smooth(by_age, cells)
ax.set_ylabel("claims per year")
ax.figure.savefig("tariff.png")

jr.save(tariff, "tariff.jaxreg")
QUOTE = """
import jaxreg as jr
drivers = {"age": [20, 50], "area": ["town", "country"], "years": [1, 1]}
print("Expected claims of two new drivers:", jr.load("tariff.jaxreg").predict(drivers).round(3))
"""
print(subprocess.check_output([sys.executable, "-c", QUOTE], text=True))
