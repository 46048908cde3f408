// Runs the user's commands one at a time, in the order given. So a key that follows "select all" acts on all.

import { button, element } from "./elements.js";
import { say } from "./notices.js";

let waiting = [], isRunning = false;

// Forgets the commands that have not started, since what they were meant for has changed.
export const dropCommands = () => (waiting = []);

// An error that the user can only read, where any other is offered another try.
export class Refusal extends Error {}

export async function run(command) {
  waiting.push(command);
  if (isRunning) return;
  document.body.ariaBusy = isRunning = true;
  while (waiting.length) {
    const next = waiting.shift();
    try {
      await next();
    } catch (error) {
      dropCommands();
      const retry = button("Try again", () => {
        say();
        run(next);
      });
      say(element("span", {}, `${error.message} `), ...(error instanceof Refusal ? [] : [retry]));
    }
  }
  document.body.ariaBusy = isRunning = false;
}
