# The R peers. Arguments: a folder of float64 files, the peer's name, and its options.
arguments <- commandArgs(TRUE)
folder <- arguments[1]
read <- function(name) {
  file <- file.path(folder, paste0(name, ".f64"))
  readBin(file, "double", file.size(file) / 8)
}
y <- read("y")
has <- function(name) file.exists(file.path(folder, paste0(name, ".f64")))
dense <- function() matrix(read("X"), if (has("fold")) length(read("fold")) else length(y))
sparse <- function() {
  Matrix::sparseMatrix(read("row") + 1, p = read("start"), x = read("values"), dims = c(length(y), length(read("start")) - 1))
}

glmnet_calls <- function(X, family) {
  suppressMessages(library(glmnet))
  response <- if (family == "cox") survival::Surv(y, read("event")) else y
  own <- switch(family, gamma = Gamma("log"), tweedie = statmod::tweedie(1.5, 0), family)
  run <- function(parallel, ...) function() {
    cv <- cv.glmnet(
      X, response, family = own, lambda = if (has("grid")) read("grid"), offset = if (has("offset")) read("offset"),
      foldid = read("fold") + 1, cox.ties = "efron", parallel = parallel, ...
    )
    if (!has("grid")) return(min(cv$cvm))
    fit <- cv$glmnet.fit
    if (is.matrix(X)) function() cbind(fit$lambda, if (family == "cox") 0 else fit$a0, t(as.matrix(fit$beta))) else cv$cvm
  }
  forks <- requireNamespace("doMC", quietly = TRUE)
  if (forks) doMC::registerDoMC(parallel::detectCores())
  tall <- is.matrix(X) && nrow(X) > ncol(X)
  calls <- list(run(forks, type.gaussian = if (tall) "covariance" else "naive"))
  if (family == "binomial" && tall) calls <- c(calls, run(forks, type.logistic = "modified.Newton"))
  if (forks && length(X) < 1e5) calls <- c(calls, run(FALSE))
  calls
}

glmnet_curve <- function(response, answer, ...) {
  suppressMessages(library(glmnet))
  X <- dense()
  grid <- read("grid")
  forks <- requireNamespace("doMC", quietly = TRUE)
  if (forks) doMC::registerDoMC(parallel::detectCores())
  list(function() answer(cv.glmnet(X, response, lambda = grid, foldid = read("fold") + 1, parallel = forks, ...)))
}

calls <- switch(arguments[2],
  glmnet = glmnet_calls(dense(), arguments[3]),
  glmnet_sparse = glmnet_calls(sparse(), arguments[3]),
  glmnet_default = glmnet_calls(if (has("X")) dense() else sparse(), arguments[3]),
  glmnet_multi_task = glmnet_curve(matrix(y, length(read("fold"))), function(cv) cv$cvm, family = "mgaussian"),
  glmnet_relaxed = glmnet_curve(y, function(cv) min(sapply(cv$relaxed$statlist, function(own) min(own$cvm))), relax = TRUE),
  glm = {
    X <- cbind(1, dense())
    list(function() glm.fit(X, y, family = binomial())$coefficients[-1])
  },
  coxph = {
    library(survival)
    X <- dense()
    event <- read("event")
    stratum <- read("stratum")
    list(function() sqrt(diag(vcov(coxph(Surv(y, event) ~ X + strata(stratum))))))
  },
  mgcv = {
    suppressMessages(library(mgcv))
    frame <- data.frame(dense())
    formula <- reformulate(sprintf("s(%s, bs = 'cr')", names(frame)), "y")
    knots <- lapply(frame, \(x) quantile(unique(x), 0:9 / 9))  # bam would take them from a sample of the rows
    fit <- switch(arguments[3],
      gam = function() gam(formula, arguments[4], frame, method = "REML"),
      bam = function() bam(formula, arguments[4], frame, knots = knots),
      discrete = function() bam(formula, arguments[4], frame, knots = knots, discrete = TRUE, nthreads = parallel::detectCores())
    )
    list(function() fitted(fit()))
  },
  leaps = {
    X <- dense()
    loadNamespace("leaps")
    list(function() summary(leaps::regsubsets(X, y, nvmax = ncol(X), really.big = TRUE))$rss)
  },
  loess = {
    x <- read("x")
    list(function() fitted(loess(y ~ x, span = 0.3, surface = arguments[3], statistics = "none")))
  },
  lowess = {
    x <- read("x")
    list(function() lowess(x, y, f = 0.3, delta = 0)$y[order(order(x))])
  },
  spline = {
    x <- read("x")
    list(function() predict(smooth.spline(x, y), x)$y)
  }
)

best <- Inf
for (call in calls) {
  deadline <- Sys.time() + 2
  for (turn in 1:10) {
    seconds <- system.time(result <- call())[["elapsed"]]
    if (seconds < best) {
      best <- seconds
      answer <- result
    }
    if (Sys.time() > deadline) break
  }
}
answer <- as.matrix(if (is.function(answer)) answer() else answer)
writeBin(c(best, ncol(answer), t(answer)), file.path(folder, "answer.f64"))
