// Requests to the server. A failure is an Error whose message is for the user.

const SECONDS_TO_WAIT = 600;  // a first search by content may have to download the model

export function urlOf(path, query) {
  return `${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => (value ?? "") !== ""))}`;
}

export async function ask(route, query = {}, body, { seconds = SECONDS_TO_WAIT, keepalive } = {}) {
  const posting = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  let response, answer;
  try {
    response = await fetch(urlOf(`/api/${route}`, query), { ...posting, keepalive, signal: AbortSignal.timeout(1000 * seconds) });
    answer = await response.json();
  } catch {
    throw new Error("The server does not answer. Is gric-ray review still running?");
  }
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

// Wraps a request so that only the latest call's outcome arrives; an earlier one never settles.
export function latest(request) {
  let turn = 0;
  return (...values) => {
    const own = ++turn;
    return new Promise((resolve, reject) =>
      request(...values).then((answer) => own === turn && resolve(answer), (error) => own === turn && reject(error)));
  };
}
