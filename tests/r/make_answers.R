# Simulates one small data set, and writes it to answers.json beside this file with R's answers for it.
#
#     Rscript tests/r/make_answers.R
#
# Penalties are written on jaxreg's scale; a comment gives the conversion wherever R's differs.

packages <- c("gglasso", "glmnet", "lars", "leaps", "MASS", "pls", "sandwich", "splines", "statmod", "survival")
for (package in packages) suppressPackageStartupMessages(library(package, character.only = TRUE))
options(warn = 2)  # an answer that R doubts is of no use
set.seed(27)

# ---- Data, rounded so that the file holds it exactly

n <- 100
p <- 6
draw_rows <- function(m) {
  z <- 0.7 * matrix(rnorm(m * p), m) + 0.7 * rnorm(m)
  z[, 6] <- 0.6 * (z[, 1] - z[, 2]) + 0.3 * z[, 6]  # a stand-in that enters first, and that the best subsets drop
  round(t(t(z) * c(1, 2, 0.5, 1.5, 1, 0.8) + c(0, 1, -2, 0.5, 3, 0)), 2)
}
X <- draw_rows(n)
X_new <- draw_rows(4)
signal <- drop(scale(X)[, 1:3] %*% c(1, -1, 0.3))
w <- sample(1:4, n, replace = TRUE)
off <- round(runif(n, -0.4, 0.4), 2)
w_new <- c(1, 2, 0.5, 4)
off_new <- c(0.3, -0.2, 0, 0.1)
fold <- sample(rep(1:3, length.out = n))
cluster <- sample(1:15, n, replace = TRUE)
mu <- exp(0.5 + 0.6 * signal + off)
y <- list(
  gaussian = round(2 + 2 * signal + rnorm(n), 2),
  binomial = rbinom(n, w, plogis(signal + off)) / w,
  poisson = rpois(n, mu),
  negative_binomial = rnbinom(n, size = 3, mu = mu),
  gamma = round(rgamma(n, 3, 3 / mu), 2) + 0.01,
  tweedie = round(rgamma(n, 2 * rpois(n, mu), 2), 2)
)
time <- ceiling(8 * rexp(n, exp(0.6 * signal)))  # whole numbers, so that many tie
event <- rbinom(n, 1, 0.75)
start <- floor(time * runif(n) * rbinom(n, 1, 0.5))
site <- sample(c("east", "north", "west"), n, replace = TRUE)
site_new <- c("west", "east", "north", "east")
x <- sample(600, n) / 100
wave <- round(sin(x) + 0.3 * rt(n, 4), 2)
x_new <- c(-0.5, 0.777, 2.5, 4.123, 6.5)

answers <- list(
  versions = c(R = format(getRversion()), sapply(packages, \(name) format(packageVersion(name)), simplify = FALSE)),
  data = list(
    X = X, X_new = X_new, weights = w, offset = off, weights_new = w_new, offset_new = off_new, fold = fold,
    cluster = cluster, y = y, time = time, event = event, start = start, strata = site, strata_new = site_new,
    x = x, wave = wave, x_new = x_new
  )
)
new <- list(X = X_new, off = off_new)

# ---- Inference

sandwiches <- function(fit) c(
  sapply(c("HC0", "HC1", "HC2", "HC3"), \(type) vcovHC(fit, type), simplify = FALSE),
  list(clustered = vcovCL(fit, cluster))
)
wald <- function(fit) {
  table <- coef(summary(fit))
  list(
    coef = table[, 1], se = table[, 2], t = table[, 3], p_value = table[, 4], cov = vcov(fit), aic = AIC(fit),
    bic = BIC(fit), loglik = c(logLik(fit)), deviance = deviance(fit), leverage = hatvalues(fit),
    cooks_distance = cooks.distance(fit), sandwich = sandwiches(fit)
  )
}
steps <- function(table, statistic) list(statistic = table[[statistic]][-1], p_value = table[[ncol(table)]][-1])

fit <- lm(y$gaussian ~ X, weights = w)
answers$lm <- c(wald(fit), list(
  conf_int = confint(fit, level = 0.9), r2 = summary(fit)$r.squared, adj_r2 = summary(fit)$adj.r.squared,
  f = summary(fit)$fstatistic[[1]], sigma = sigma(fit), standardized = rstandard(fit),
  confidence = predict(fit, new, interval = "confidence")[, -1],
  prediction = predict(fit, new, interval = "prediction", weights = w_new)[, -1],
  anova = steps(anova(update(fit, ~ X[, 1:2]), update(fit, ~ X[, 1:3]), fit), "F")
))

families <- list(
  gaussian = gaussian(), binomial = binomial(), poisson = poisson(), negative_binomial = negative.binomial(3),
  gamma = Gamma("log"), tweedie = tweedie(var.power = 1.4, link.power = 0)
)
registerS3method("logLik", "given_theta", stats:::logLik.glm)
for (name in names(families)) {
  fit_columns <- function(columns) {
    X <- X[, columns]
    fit <- glm(y[[name]] ~ X + offset(off), families[[name]], weights = w, epsilon = 1e-15, maxit = 200)
    if (name == "negative_binomial") {  # as from glm.nb, so that the dispersion is 1; theta is given, and not counted
      fit[c("theta", "SE.theta", "twologlik")] <- list(3, NA, 2 * fit$rank - fit$aic)
      class(fit) <- c("given_theta", "negbin", class(fit))
    }
    fit
  }
  fit <- fit_columns(1:p)
  dispersion <- summary(fit)$dispersion
  on_scale <- function(type) predict(fit, new, type, se.fit = TRUE, dispersion = dispersion)
  nested <- lapply(list(1:2, 1:3, 1:p), \(columns) structure(fit_columns(columns), class = c("glm", "lm")))
  answers$glm[[name]] <- c(wald(fit), list(
    null_deviance = fit$null.deviance, dispersion = dispersion, predict = on_scale("response")$fit,
    predict_se = on_scale("response")$se.fit, link_se = on_scale("link")$se.fit,
    residuals = sapply(c("response", "pearson", "deviance"), \(type) residuals(fit, type), simplify = FALSE),
    anova = if (dispersion == 1) {
      steps(do.call(anova, c(nested, test = "LRT", dispersion = 1)), "Deviance")
    } else {
      steps(do.call(anova, c(nested, test = "F")), "F")
    }
  ))
}

cox <- function(formula) coxph(formula, weights = w, robust = FALSE, eps = 1e-11, model = TRUE)
fit <- cox(Surv(start, time, event) ~ X + offset(off) + strata(site))
times <- c(0.5, 3, 7.5, 15)
curves <- summary(survfit(fit, data.frame(X = I(X_new), off = off_new, site = site_new)), times, extend = TRUE)
answers$coxph <- list(
  coef = coef(fit), se = sqrt(diag(vcov(fit))), p_value = coef(summary(fit))[, "Pr(>|z|)"], loglik = fit$loglik[2],
  likelihood_ratio = 2 * diff(fit$loglik), aic = AIC(fit), bic = BIC(fit), martingale = residuals(fit, "martingale"),
  deviance = residuals(fit, "deviance"), concordance = concordance(fit)$concordance, times = times,
  survival = t(matrix(curves$surv, length(times))), clustered = vcovCL(fit, cluster),
  anova = steps(anova(cox(Surv(start, time, event) ~ X[, 1:2] + offset(off) + strata(site)), fit), "Chisq")
)

# ---- Subsets, exact paths and components

for (method in c("exhaustive", "forward", "backward")) {
  search <- regsubsets(X, y$gaussian, method = method)
  answers$leaps[[method]] <- with(summary(search), list(chosen = 1 * which[, -1], rss = rss, cp = cp, adj_r2 = adjr2))
}

for (type in c("lasso", "lar", "forward.stagewise")) {  # lars scales columns to unit norm, and does not divide by n
  fit <- lars(X, y$gaussian, type)
  answers$lars[[type]] <- list(lam = c(fit$lambda / sqrt(n), 0), coef = coef(fit))
}

for (method in c("pcr", "plsr")) {
  fit <- get(method)(y$gaussian ~ X, scale = TRUE, validation = "CV", segments = split(1:n, fold))
  answers$pls[[method]] <- list(predict = t(drop(predict(fit, new))), cv_mean = drop(fit$validation$PRESS) / n)
}

# ---- Penalties

lam <- c(0.5, 0.2, 0.1, 0.03, 0.01, 0.002)
tight <- list(thresh = 1e-22, maxit = 1e7, epsnr = 1e-15, mxitnr = 1000)
by_row <- function(fit) t(as.matrix(coef(fit)))
answers$lam <- lam

fit <- lm.ridge(y$gaussian ~ X, lambda = n * lam)  # its penalty stands beside the sum of squares
answers$ridge <- coef(fit)

fit <- cv.glmnet(X, y$gaussian, weights = w, lambda = lam, foldid = fold, control = tight)
answers$cv_glmnet <- list(
  coef = by_row(fit$glmnet.fit), mean = fit$cvm, se = fit$cvsd, best = fit$lambda.min, best_1se = fit$lambda.1se
)

# glmnet divides its ridge term by the sd of y, and makes the penalty factors sum to p.
unit <- y$gaussian / sqrt(mean((y$gaussian - mean(y$gaussian))^2))
factor <- c(0.5, 1, 2, 0, 1.5, 1)
fit <- glmnet(X, unit, alpha = 0.4, lambda = lam, penalty.factor = factor, control = tight)
answers$elastic_net <- list(penalty_factor = factor, coef = by_row(fit))

glmnet_families <- c(list(binomial = "binomial", poisson = "poisson"), families[c("gamma", "tweedie")])
for (name in names(glmnet_families)) {
  response <- if (name == "binomial") cbind(1 - y$binomial, y$binomial) else y[[name]]
  fit <- glmnet(X, response, glmnet_families[[name]], weights = w, lambda = lam, control = tight)
  answers$glmnet[[name]] <- by_row(fit)
}
cox_path <- function(response) by_row(glmnet(X, response, "cox", lambda = lam, cox.ties = "efron", control = tight))
answers$glmnet$cox <- cox_path(Surv(time, event))
answers$glmnet$strata_and_start <- cox_path(stratifySurv(Surv(start, time, event), site))

groups <- c(1, 1, 2, 3, 3, 3)
fit <- gglasso(X, y$gaussian, groups, lambda = lam, eps = 1e-22, maxit = 1e9)
answers$gglasso <- list(groups = groups, coef = by_row(fit))

# Fusion alone is a lasso on the steps between coefficients, in which the first coefficient is free.
sums <- 1 * lower.tri(diag(p), diag = TRUE)
fit <- glmnet(
  X %*% sums, y$gaussian, lambda = lam * (p - 1) / p, penalty.factor = c(0, rep(1, p - 1)), standardize = FALSE,
  control = tight
)
answers$fused <- cbind(fit$a0, t(sums %*% as.matrix(fit$beta)))

# ---- Curves

# smooth.spline works on x scaled to [0, 1], beside the sum of squares.
fit <- smooth.spline(x, wave, w, lambda = n * 0.005 / diff(range(x))^3, all.knots = TRUE)
answers$smooth_spline <- list(
  lam = 0.005, df = fit$df, gcv = fit$cv.crit, predict = predict(fit, x_new)$y, slope = predict(fit, x_new, 1)$y
)

fit <- loess(wave ~ x, span = 0.4, surface = "direct", statistics = "exact")
answers$loess <- list(df = fit$trace.hat, predict = predict(fit, x_new))

beyond <- function(basis) suppressWarnings(predict(basis, x_new))[, ]  # bs warns outside the data
answers$basis <- list(poly = beyond(poly(x, 4)), bs = beyond(bs(x, df = 6)), ns = beyond(ns(x, df = 4)))

# ---- The file, with one line for each array

without_names <- function(value) if (is.list(value)) lapply(value, without_names) else unname(unclass(value))
text <- jsonlite::toJSON(without_names(answers), auto_unbox = TRUE, digits = I(9), na = "null", pretty = 1)
text <- gsub(", ", ",", gsub("\\s*\n\\s*(?=[][])", "", text, perl = TRUE))
script <- sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))
writeLines(text, file.path(dirname(script), "answers.json"))
