// Changes to what has been typed.

import { connect } from "../connection.js";
import { session, state } from "../state.js";
import { saveKey } from "../storage.js";
import { action } from "./action.js";

export const editDraft = action((text) => {
  state.drafts[state.mode] = text;
});

export const editSetting = action((name, text) => {
  state.settings[name] = text;
  if (session.error?.place === name) session.error = null;
});

export const useSettings = action((run) => {
  Object.assign(state.settings, run.settings);
  if (run.mode !== "chat") state.drafts[run.mode] = run.text;
  state.pane = "settings";
});

export const editKey = action((key) => {
  session.key = key;
  saveKey(key);
});

export const reconnect = action(async () => {
  await connect();
  if (session.error?.place === "key") session.error = null;
});
