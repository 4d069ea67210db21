// Each tab keeps its own copy of the state, and a new tab starts from the one that changed last.

const NAME = `oddsmith-playground-1:${location.pathname}`;
const KEY_NAME = `${NAME}:key`;

// A browser may forbid storage, or have no room left.
function attempt(work) {
  try {
    return work();
  } catch {
    return null;
  }
}

export const loadState = () => attempt(() => JSON.parse(sessionStorage.getItem(NAME) ?? localStorage.getItem(NAME)));

// Gives whether it was saved.
export function saveState(state) {
  const json = JSON.stringify(state);
  return attempt(() => {
    sessionStorage.setItem(NAME, json);
    localStorage.setItem(NAME, json);
    return true;
  });
}

// The API key ends with the tab.
export const loadKey = () => attempt(() => sessionStorage.getItem(KEY_NAME)) ?? "";
export const saveKey = (key) => attempt(() => sessionStorage.setItem(KEY_NAME, key));
