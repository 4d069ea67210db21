// An error that is meant for the user. `param` names the request's field at fault, if one is.
export class Refusal extends Error {
  constructor(message, param) {
    super(message);
    this.param = param;
  }
}

export const wasAborted = (error) => error.name === "AbortError";
