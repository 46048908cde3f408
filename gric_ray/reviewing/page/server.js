// Requests to the server. A failure is an Error whose message is for the user.

export function address(path, query) {
  return `${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value !== ""))}`;
}

export async function ask(route, query = {}, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(address(`/api/${route}`, query), options).catch(() => {
    throw new Error("The server does not answer. Run gric-ray review again, and open the address that it prints.");
  });
  const answer = await response.json();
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
