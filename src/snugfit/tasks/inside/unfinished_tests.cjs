// Node exits with status 0 when nothing is left to do, even if the tests still wait for a promise that never settles.
// This module fails such a program. It is loaded with --require, before the program.
const { promiseHooks } = require("node:v8");

const waiting = new Set();

function callers(above) {
  const { prepareStackTrace, stackTraceLimit } = Error;
  const trace = {};
  Object.assign(Error, { prepareStackTrace: (_, frames) => frames, stackTraceLimit: 5 });
  Error.captureStackTrace(trace, above);
  const frames = trace.stack;
  Object.assign(Error, { prepareStackTrace, stackTraceLimit });
  return frames;
}

// Record each `await` and `then` of the tests until it goes on. `isTest` says whether a stack frame lies in the tests.
function watch(isTest) {
  function init(promise, parent) {
    if (!parent) return;
    for (const frame of callers(init)) {
      const file = frame.getFileName();
      if (!file && ["race", "any"].includes(frame.getFunctionName())) return; // A race's loser need not settle.
      if (!file || /^node:(assert|internal\/promise_hooks)/.test(file)) continue;
      if (isTest(frame)) waiting.add(promise);
      return;
    }
  }
  const forget = (promise) => waiting.delete(promise);
  promiseHooks.createHook({ init, before: forget, settled: forget });
  let ranOutOfWork = false;
  process.once("beforeExit", () => (ranOutOfWork = true));
  process.once("exit", (status) => {
    if (ranOutOfWork && waiting.size && !status) {
      require("node:fs").writeSync(2, "The tests did not finish, because they wait for a promise that never settles.\n");
      process.exitCode = 1;
    }
  });
}

// Tests that follow the answer in one file call this on their first line.
Object.defineProperty(globalThis, "snugfitTestsBegin", {
  value: function begin() {
    const [first] = callers(begin);
    watch((frame) => frame.getFileName() === first.getFileName() && frame.getLineNumber() >= first.getLineNumber());
  },
});

// In a task's command, the tests are the script that Node runs, unless that is the answer or a test framework.
if (process.env.SNUGFIT_ANSWER && process.argv[1]) {
  const script = require("node:path").relative(process.env.HOME, process.argv[1]);
  const files = [process.argv[1], require("node:url").pathToFileURL(process.argv[1]).href];
  const isOwn = !(script in JSON.parse(process.env.SNUGFIT_ANSWER).lines) && !/^\.\.|node_modules/.test(script);
  if (isOwn) watch((frame) => files.includes(frame.getFileName()));
}
