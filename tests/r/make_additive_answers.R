# Simulates one small data set, and writes it to additive.json beside this file with mgcv's answers for it.
#
#     Rscript tests/r/make_additive_answers.R

suppressPackageStartupMessages(library(mgcv))
set.seed(3)

n <- 120
d <- data.frame(
  a = round(runif(n), 3), b = round(exp(rnorm(n)), 2), c = round(rnorm(n), 2), g = factor(sample(c("u", "v"), n, TRUE)),
  w = sample(1:3, n, TRUE), o = round(runif(n, -0.3, 0.3), 2), dead = rbinom(n, 1, 0.8)
)
eta <- sin(5 * d$a) * ifelse(d$g == "u", 1, 0.3) + log(d$b) / 2 + d$c / 3
d$gaussian <- round(eta + rnorm(n) / 3, 2)
d$binomial <- rbinom(n, d$w, plogis(2 * eta)) / d$w
d$poisson <- rpois(n, exp(1 + eta + d$o))
d$gamma <- round(rgamma(n, 3, 3 / exp(eta)), 3)
d$time <- signif(rexp(n, exp(eta)), 4)
new <- data.frame(a = c(-0.2, 0.3, 0.77, 1.4), b = c(1, 30, 0.5, 2), c = c(0, 1, -2, 0.5), g = c("u", "v", "v", "u"), o = 0)

model <- function(response, terms = "c + g + s(a, bs = 'cr') + s(b, bs = 'cr')") as.formula(paste(response, "~", terms))
answers <- function(fit) {
  link <- predict(fit, new, se.fit = TRUE)
  terms <- predict(fit, new, type = "terms", se.fit = TRUE)
  table <- summary(fit)
  list(
    link = link$fit, link_se = link$se.fit, terms = terms$fit, terms_se = terms$se.fit, edf = table$edf,
    reference_df = table$s.table[, "Ref.df"], statistic = table$s.table[, 3], p_value = table$s.table[, 4],
    coef = table$p.coeff, se = table$se[seq_along(table$p.coeff)], deviance = deviance(fit)
  )
}
by <- gam(model("gaussian", "g + s(a, bs = 'cr', by = g) + s(b, bs = 'cr', k = 6)"), data = d, weights = w, method = "REML")
fits <- list(
  by = by,
  binomial = gam(model("binomial"), binomial, d, weights = w, method = "REML"),
  gamma = gam(model("gamma"), Gamma("log"), d, method = "REML"),
  cox = gam(model("time"), cox.ph, d, weights = dead),
  gcv = gam(model("gaussian"), data = d),
  ubre = gam(update(model("poisson"), ~ . + offset(o)), poisson, d)
)

without_names <- function(value) if (is.list(value)) lapply(value, without_names) else unname(drop(as.matrix(value)))
result <- c(list(mgcv = format(packageVersion("mgcv")), data = d, new = new), lapply(fits, answers))
text <- jsonlite::toJSON(without_names(result), auto_unbox = TRUE, digits = I(7), pretty = 1)
script <- sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))
writeLines(gsub(", ", ",", gsub("\\s*\n\\s*(?=[][])", "", text, perl = TRUE)), file.path(dirname(script), "additive.json"))
