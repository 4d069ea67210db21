// What every action has in common: the page is drawn again, and an error is shown where it belongs.

import { connect } from "../connection.js";
import { Refusal, wasAborted } from "../errors.js";
import { FIELDS, applies, paramOf } from "../fields.js";
import { changed, reveal, session, state } from "../state.js";

function report(error) {
  if (wasAborted(error)) return;
  if (!(error instanceof Refusal)) throw error;
  const context = { ...state, server: session.server };
  const field = FIELDS.find((one) => paramOf(one) === error.param && applies(one, context))?.name;
  const place = error.param === "api_key" ? "key" : field;
  const message = error.message.replace(/^structured_outputs has a (\w+) that/, "This $1");
  session.error = { message, place, remedy: error.remedy };
  session.asksForKey ||= place === "key";
  if (field) state.pane = "settings";
  if (place) reveal(`[name=${place}]`, { takesFocus: true });
}

export function action(work) {
  return async (...values) => {
    try {
      const pending = work(...values);
      changed();
      await pending;
    } catch (error) {
      report(error);
    } finally {
      changed();
    }
  };
}

// An action that generates or scores. It ends the one before it, and gets a signal that Stop aborts.
export function task(work) {
  return action(async (...values) => {
    session.work?.abort();
    const own = new AbortController();
    session.work = own;
    session.error = null;
    state.pane = "output";
    try {
      await connect(own.signal);
      await work(own.signal, ...values);
    } finally {
      if (session.work === own) session.work = null;
    }
  });
}
